"""The chart's own containers as local processes, rolled by Kubernetes' own controllers."""

import json

from layaway.v1 import router_pb2
from tests.deploy.rig.load import Client, load
from tests.deploy.rig.tools import HERE
from tests.support.stack import wait_until

PROMPTS = [("Say a word", 4), ("Say a line", 40), ("Tell a long story", 200)]


def ready_workers(client):
    status = client.stub.GetStatus(router_pb2.GetStatusRequest(), metadata=client.metadata)
    return {each.name for each in status.workers if each.health == router_pb2.WORKER_HEALTH_READY}


def has_scorer(client):
    """DNS lists a pod only some seconds after it is ready."""
    status = client.stub.GetStatus(router_pb2.GetStatusRequest(), metadata=client.metadata)
    return status.scorer.startswith("Laya is")


def models(client):
    listed = client.stub.ListModels(router_pb2.ListModelsRequest(), metadata=client.metadata)
    return {model.name for model in listed.models}


def names(pods):
    return {pod.name for pod in pods}


def reconfigure(node, keys, *arguments):
    node.cluster.install(node.namespace, "--values", HERE / "local-values.yaml", *arguments)
    patch = json.dumps({"stringData": {"api-keys": keys}})
    node.cluster.kubectl("patch", "secret/layaway-keys", f"-n{node.namespace}", f"--patch={patch}")
    for pod in node.running():
        pod.update_volumes()


def reloaded(node, component, setting, times):
    return all(pod.log.count(f"reloaded: {setting}") >= times for pod in node.running(component))


def test_every_probe_of_every_pod_passes(node):
    components = sorted(pod.component for pod in node.running())
    assert components == ["router", "router", "scorer", "worker", "worker"]
    for pod in node.running():
        assert all(map(pod.probe, ("startup", "readiness", "liveness"))), pod.log


def test_a_request_passes_through_a_router_the_scorer_and_llama_cpp(node):
    for router in node.running("router"):
        with Client(node, router.address) as client:
            wait_until(lambda it=client: has_scorer(it))
    with Client(node) as client:
        first, *_ = client.stream("Write a Python function to sort", model="auto", max_tokens=1)
        *_, last = client.stream("Hello", model="tiny", max_tokens=8)
        question = {"type": "noul", "instructions": "Is it a greeting?"}
        scored = client.post("/v1/systemone", {"state": "Hello", "questions": {"q": question}})

    assert first.route.worker in names(node.running("worker"))
    assert (first.route.request_class, first.route.model) == ("code", "script")
    assert last.result.usage.completion_tokens == 8
    assert scored.status_code == 200, scored.text


def test_a_worker_added_behind_the_same_name_gets_work(node):
    before = names(node.running("worker"))
    scale = ("scale", "deployment/layaway-worker-cpu", f"--namespace={node.namespace}")
    node.cluster.kubectl(*scale, "--replicas=3")
    node.settle()
    (added,) = names(node.running("worker")) - before
    with Client(node) as client:
        wait_until(lambda: added in ready_workers(client))
        *_, last = client.stream("Hello", max_tokens=2, device=added)
        assert last.result.worker == added

        node.cluster.kubectl(*scale, "--replicas=2")
        node.settle()
        wait_until(lambda: ready_workers(client) == names(node.running("worker")))


def test_a_new_model_and_a_new_key_reach_the_pods_that_are_running(node):
    pods, keys = node.running(), node.secret("layaway-keys")["api-keys"]
    reconfigure(node, f"{keys},another", "--set=workers[0].models.added.source=/models/tiny.gguf")
    wait_until(lambda: reloaded(node, "router", "api_key", times=1))
    wait_until(lambda: reloaded(node, "worker", "models.added", times=1))
    node.settle()
    with Client(node) as client:
        client.metadata = [("authorization", "Bearer another")]
        wait_until(lambda: "added" in models(client))
        *_, last = client.stream("Hello", model="added", max_tokens=2)
    assert last.result.model == "added"
    assert node.running() == pods

    reconfigure(node, keys)
    wait_until(lambda: reloaded(node, "router", "api_key", times=2))
    wait_until(lambda: reloaded(node, "worker", "models.added", times=2))
    node.settle()
    assert node.running() == pods


def test_an_upgrade_replaces_every_pod_under_load_and_cuts_no_reply(node):
    old = node.running()
    with Client(node) as client:
        expected = {prompt: client.over_grpc(prompt, length).text for prompt, length in PROMPTS}
        *_, turn = client.stream("Remember this. " * 20, max_tokens=4, session="kept")

    with load(node, PROMPTS) as replies:
        wait_until(lambda: len(replies) > len(PROMPTS))
        values = HERE / "local-values.yaml"
        node.cluster.install(node.namespace, "--values", values, "--set=image.tag=next")
        node.settle()
        wait_until(lambda: not set(old) & set(node.running()))

    assert [reply for reply in replies if reply.text != expected[reply.prompt]] == []
    assert [pod.process.returncode for pod in old] == [0] * len(old)
    served_by = {worker for reply in replies for worker in reply.workers}
    assert served_by & names(old)
    assert served_by & names(node.running())
    with Client(node) as client:
        *_, again = client.stream("Remember this. " * 20, max_tokens=4, session="kept")
    assert again.result.worker != turn.result.worker
    assert again.result.usage.reused_tokens >= turn.result.usage.prompt_tokens - 1
    moved = sum(len(reply.workers) > 1 for reply in replies)
    print(f"{len(replies)} replies, all whole; {moved} over gRPC changed worker on the way")


def test_a_node_with_both_workers_is_drained_and_routers_are_never_without_one(node):
    old = node.running("worker")
    to_evict = names(old)
    with Client(node) as client, load(node, PROMPTS[:1]) as replies:

        def drained():
            to_evict.difference_update(
                [name for name in to_evict if node.cluster.evict(node.namespace, name)]
            )
            assert ready_workers(client)
            return not set(old) & set(node.running())

        wait_until(drained, timeout=300)
        node.settle()

    assert len({reply.text for reply in replies}) == 1
    assert [pod.process.returncode for pod in old] == [0, 0]


def test_every_line_of_every_log_is_json_and_none_is_an_error(node):
    for pod in node.pods.values():
        lines = [json.loads(line) for line in pod.log.splitlines()]
        assert {line["service"] for line in lines} == {pod.component}
        assert [line for line in lines if line["level"] == "error"] == []
