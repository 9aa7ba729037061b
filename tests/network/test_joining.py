"""Machines that join over a network with no way to the hub. The tests build on each other."""

import filecmp
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from layaway.client import Client
from layaway.router.joining.manifests import CHUNK_BYTES
from tests.support.ggufs import write_llama
from tests.support.machines import JoinedMachine
from tests.support.namespaces import Network
from tests.support.stack import LAYAWAY, wait_until

SENT = "layaway_router_weights_sent_bytes_total"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def site(tmp_path_factory, smol):
    folder = tmp_path_factory.mktemp("joining")
    with Network() as network:
        models = {"smol": {"source": smol, "ctx": 512, "aliases": ["small"]}}
        home, hosts = network.machine(), [network.machine() for _ in range(4)]
        server = network.enter_context(home.process(folder, "serve", "--device=cpu", models=models))
        machines = [JoinedMachine(folder / f"m{n}", it.enter) for n, it in enumerate(hosts)]
        for each in machines:
            network.callback(each.stop)
        client = network.enter_context(Client(server.address))
        yield SimpleNamespace(**locals())


def answer(site, machine):
    options = {"model": "small", "device": f"{machine.name}/cpu", "temperature": 0}
    return site.client.generate(QUESTION, max_tokens=8, **options).text


def wait_for(site, machines, model="smol"):
    for machine in machines:
        wait_until(lambda it=machine: time.sleep(0.1) or it.serves(site.client, model))


@pytest.mark.parametrize("command", [["invite"], ["reload"], ["models", "remove", "smol"]])
def test_a_server_without_keys_takes_no_changes_from_another_machine(site, command):
    address = f"--address={site.home.address_of(site.server)}"
    done = subprocess.run(
        [*site.hosts[0].enter, LAYAWAY, *command, address], capture_output=True, text=True
    )
    assert done.returncode == 4
    assert "only from its own machine" in done.stderr


def test_three_machines_join_and_the_weights_leave_the_server_once(site, smol):
    seconds = []
    for machine in site.machines[:3]:
        token, began = site.client.invite().token, time.monotonic()
        wait_for(site, [machine.start(token)])
        seconds.append(round(time.monotonic() - began, 1))
        assert "Paris" in answer(site, machine)

    print(f"joined in {seconds} s")
    assert site.server.metric(SENT) == smol.stat().st_size
    assert [it.context for it in site.machines[0].worker(site.client).models] == [512]


def test_a_model_that_all_copy_at_once_leaves_the_server_once_and_goes_when_removed(site, tmp_path):
    parts = write_llama(tmp_path / "split.gguf", tensors_per_part=8).parent.glob("split-*.gguf")
    sizes = {part: part.stat().st_size for part in parts}
    before = site.server.metric(SENT)

    site.client.add_model(str(min(sizes)), name="split")
    wait_for(site, site.machines[:3], "split")

    assert site.server.metric(SENT) - before == sum(sizes.values())
    assert site.client.generate("Hi", model="split", device="m2/cpu", seed=0, max_tokens=2).ids
    site.client.remove_model("split")
    assert [model.name for model in site.client.models()] == ["smol"]
    wait_until(lambda: all(len(machine.copies()) == 1 for machine in site.machines[:3]))


def test_a_conversation_moves_between_joined_machines_without_passing_the_server(site):
    long = {"model": "smol", "max_tokens": 1, "session": "s"}
    site.client.generate("Remember this. " * 30, device="m0/cpu", **long)
    for name in ("cpu", "m2/cpu"):
        site.client.drain(name)
    before = site.home.received_bytes, site.hosts[1].received_bytes

    assert site.client.drain("m0/cpu") >= 1

    assert site.home.received_bytes - before[0] < 1e6 < site.hosts[1].received_bytes - before[1]
    for name in ("cpu", "m0/cpu", "m2/cpu"):
        site.client.drain(name, undo=True)


def test_a_copy_survives_a_damaged_chunk_its_sources_death_and_its_own(site, smol):
    *_, source, late = site.machines
    with source.copies()[0].open("rb+") as damaged:
        damaged.seek(2 * CHUNK_BYTES + 99)
        damaged.write(b"damage")
    sent, received = site.server.metric(SENT), site.hosts[3].received_bytes

    def wait_for_chunks(count):
        size = count * CHUNK_BYTES
        wait_until(lambda: any(it.stat().st_size >= size for it in late.copies("*.partial")))

    with site.network.slow_link(site.hosts[3], "300mbit"):
        late.start(site.client.invite().token)
        wait_for_chunks(8)
        source.stop()
        wait_for_chunks(20)
        late.stop()
    assert not late.copies()
    wait_for(site, [late.start()])

    assert "chunk 2 from " in late.log
    assert filecmp.cmp(late.copies()[0], smol, shallow=False)
    assert site.hosts[3].received_bytes - received < 1.4 * smol.stat().st_size
    assert site.server.metric(SENT) == sent


def test_a_machine_comes_back_at_a_new_address(site):
    host, machine = site.hosts[0], site.machines[0]
    moved = host.ip.removesuffix("2") + "9"
    host.shell(
        f"ip address del {host.ip}/24 dev eth0",
        f"ip address add {moved}/24 dev eth0",
        f"ip route replace default via {host.ip.removesuffix('2')}1",
    )

    wait_until(lambda: time.sleep(0.1) or machine.worker(site.client).address.startswith(moved))
    wait_for(site, [machine])
    assert "Paris" in answer(site, machine)


def test_machines_come_back_after_the_server_has_restarted(site):
    running = [site.machines[n] for n in (0, 1, 3)]
    pids = [machine.worker(site.client).pid for machine in running]
    site.server.stop(signal.SIGKILL)
    site.server.start()

    with Client(site.server.address) as site.client:
        wait_for(site, running)
        assert [machine.worker(site.client).pid for machine in running] == pids
        assert "Paris" in answer(site, running[1])
        assert [it.name for it in site.client.status().machines if not it.address] == ["m2"]
    assert site.server.metric(SENT) == 0
    assert running[1].stop(signal.SIGTERM) == 0
