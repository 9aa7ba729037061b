from dataclasses import dataclass

import pytest

from layaway.v1.router_pb2 import WORKER_HEALTH_READY
from tests.support.keyed import SERVICE
from tests.support.namespaces import Network
from tests.support.routing import status
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

MODELS = {"m": scripted(step_seconds=0.01, token_seconds=0.001, token_bytes=2500)}


@dataclass
class Site:
    network: Network
    machines: dict
    router: Process
    workers: dict

    def wait_ready(self):
        def ready():
            return all(each.health == WORKER_HEALTH_READY for each in status(self.router).workers)

        wait_until(ready, what="the router to have every worker")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A router and the workers `a` and `b`, each on a machine of its own."""
    folder = tmp_path_factory.mktemp("site")
    common = {"service_key": SERVICE, "stream_interval": 0}
    with Network() as network:
        machines = {name: network.machine() for name in ("router", "a", "b")}
        workers = {
            name: machines[name].process(
                folder / name, "worker", name=name, models=MODELS, preload=True, **common
            )
            for name in "ab"
        }
        addresses = [machines[name].address_of(each) for name, each in workers.items()]
        router = machines["router"].process(
            folder, "router", worker=addresses, stall_timeout=3, **common
        )
        for each in (*workers.values(), router):
            network.callback(each.start(wait=False).stop, 9)
        for each in (*workers.values(), router):
            wait_until(each._ready)
        yield Site(network, machines, router, workers)
