#!/bin/sh
# Installs what `make test-deploy` runs, on Debian or Ubuntu. It needs micromamba, and does
# nothing when the tools are there. The tests look in the same folder, and then on PATH.
set -eu

tools="${XDG_CACHE_HOME:-$HOME/.cache}/layaway/deploy-tools"

# conda-forge's Prometheus has no promtool.
if ! command -v prometheus >/dev/null || ! command -v promtool >/dev/null ||
    ! command -v systemd-analyze >/dev/null; then
    sudo=""
    [ "$(id -u)" -eq 0 ] || sudo="sudo"
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends prometheus systemd
fi

for program in kube-apiserver kube-controller-manager etcd helm kubectl docker-compose; do
    if [ ! -x "$tools/bin/$program" ]; then
        micromamba create --yes --quiet --prefix "$tools" --channel conda-forge \
            kubernetes-server kubernetes-client kubernetes-helm etcd docker-compose
    fi
done
