"""Stands in for the scheduler and a kubelet, so that the real controllers can roll pods."""

import threading
from datetime import UTC, datetime

from tests.deploy.rig.network import Network
from tests.deploy.rig.pods import Pod, decoded
from tests.support.stack import wait_until

_SYNC_SECONDS = 0.3
_MERGE = {"content-type": "application/merge-patch+json"}


class Node:
    """Runs every pod of one namespace, for as long as it is entered."""

    def __init__(self, cluster, namespace, folder):
        self.cluster = cluster
        self.namespace = namespace
        self.folder = folder
        self.network = Network(folder)
        self.pods = {}
        """By name, including those that have ended."""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._closing.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.process.kill()
            pod.process.wait()
        self.network.close()

    def get(self, path, group=None):
        return self.cluster.get(self.namespace, path, group)

    def secret(self, name):
        return decoded(self.get(f"secrets/{name}"))

    def running(self, component=None):
        pods = [pod for pod in list(self.pods.values()) if pod.process.poll() is None]
        return [pod for pod in pods if component in (None, pod.component)]

    def settle(self):
        """Waits until every Deployment has rolled out, and its old pods have ended."""

        def settled():
            assert self._thread.is_alive()
            for pod in list(self.pods.values()):
                assert not any(code > 0 for code in pod.exit_codes), pod.log
            self._closing.wait(_SYNC_SECONDS)
            deployments, pods = self.get("deployments", "apps/v1"), self.running()
            # A deleted pod leaves its Deployment's status before this node has signalled it.
            no_extra = len(pods) == sum(each["spec"]["replicas"] for each in deployments)
            return no_extra and all(map(_rolled_out, deployments)) and all(it.ready for it in pods)

        wait_until(settled, timeout=300, what="the rollout")

    def _run(self):
        while not self._closing.wait(_SYNC_SECONDS):
            # Before any signal, so that a pod has to outlast an endpoint that is out of date.
            self.network.update(self.get("services"), self.running())
            for manifest in self.get("pods"):
                self._sync(manifest)

    def _sync(self, manifest):
        name = manifest["metadata"]["name"]
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name}"
        api = self.cluster.api
        if name not in self.pods:
            binding = {"metadata": {"name": name}, "target": {"name": "local"}}
            api.post(f"{path}/binding", json=binding).raise_for_status()
            self.pods[name] = Pod(self, manifest, self.network.new_address())
        pod = self.pods[name]

        if "deletionTimestamp" in manifest["metadata"] and not pod.terminating:
            pod.terminating = True
            pod.process.terminate()
        if pod.process.poll() is not None:
            pod.exit_codes.append(pod.process.returncode)
            if pod.terminating:
                api.delete(path, params={"gracePeriodSeconds": 0}).raise_for_status()
                return
            pod.start()

        ready = not pod.terminating and pod.probe("readiness")
        if ready != pod.ready:
            pod.ready = ready
            api.patch(f"{path}/status", json=_status(pod), headers=_MERGE).raise_for_status()


def _status(pod):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    ready = {"type": "Ready", "status": str(pod.ready), "lastTransitionTime": now}
    return {"status": {"phase": "Running", "podIP": pod.address, "conditions": [ready]}}


def _rolled_out(deployment):
    status = deployment["status"]
    counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")}
    seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return seen and counts == {deployment["spec"]["replicas"]}
