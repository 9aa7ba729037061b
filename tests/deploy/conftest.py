import pytest

from tests.deploy.rig.cluster import control_plane
from tests.deploy.rig.node import Node
from tests.deploy.rig.tools import HERE
from tests.support.certificates import write_certificates
from tests.support.ggufs import write_llama
from tests.support.laya import write_tiny_checkpoint


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def node(cluster, tmp_path_factory):
    """The chart with keys and mutual TLS, installed and running."""
    folder = tmp_path_factory.mktemp("node")
    (folder / "models").mkdir()
    write_llama(folder / "models/tiny.gguf")
    write_tiny_checkpoint(folder / "models/laya")

    namespace = cluster.create_namespace("local")
    files = write_certificates(folder / "tls", f"layaway.{namespace}.svc").values()
    cluster.create_secret(namespace, "tls", {file.name: file.read_text() for file in files})
    cluster.install(namespace, "--values", HERE / "local-values.yaml")
    with Node(cluster, namespace, folder) as node:
        node.settle()
        yield node
