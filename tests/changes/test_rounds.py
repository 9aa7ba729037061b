"""Months of changes in a minute: no reply is cut, and nothing piles up."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from layaway.client import Client
from layaway.shared.errors import ModelNotFound, Unauthenticated
from tests.support.ggufs import write_llama
from tests.support.hub import Hub
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

ROUNDS = 20
TOKENS = 60


def test_twenty_rounds_under_load_cut_no_reply_and_what_was_added_outlasts_a_restart(tmp_path):
    weights = [write_llama(tmp_path / f"{seed}.gguf", seed) for seed in range(2)]
    whole, key, done = Counter(), ["key-0"], threading.Event()

    def load(model):
        """A call may be turned away before its first token, but never after."""
        while not done.wait(0.02):
            ids = 0
            with Client(server.address, api_key=key[0]) as user:
                try:
                    options = {"model": model, "max_tokens": TOKENS, "ignore_eos": True}
                    for token in user.stream("Hi", **options):
                        ids += len(token.ids)
                except (ModelNotFound, Unauthenticated) as error:
                    assert not ids
                    assert model == "changing" or isinstance(error, Unauthenticated)
                    continue
            assert ids == TOKENS
            whole[model] += 1

    def is_writing():
        models = boss.status().workers[0].models
        return any(it.name == "changing" and any(w.running for w in it.work) for it in models)

    def has_whole_replies(count):
        return min(whole["steady"], whole["changing"]) >= count or any(it.done() for it in loads)

    with Hub() as hub, ThreadPoolExecutor() as pool:
        env = hub.variables(tmp_path / "hf") | {"LAYAWAY_CACHE_DIR": str(tmp_path / "cache")}
        models = {"steady": scripted(step_seconds=0.02)}
        keys = {"api_key": key, "operator_key": "boss"}
        server = Process(tmp_path, "serve", "--device=cpu", models=models, env=env, **keys)
        with server, Client(server.address, api_key="boss") as boss:
            loads = [pool.submit(load, model) for model in ("steady", "changing") * 2]
            try:
                for number in range(1, ROUNDS + 1):
                    hub.publish("acme/changing", {"m-Q8_0.gguf": weights[0]})
                    boss.add_model("acme/changing")
                    wait_until(is_writing)
                    hub.publish("acme/changing", {"m-Q8_0.gguf": weights[number % 2]})
                    boss.update_model("changing")
                    server.configure(api_key=[f"key-{number}"])
                    assert boss.reload().applied == ["api_key"]
                    key[0] = f"key-{number}"
                    wait_until(partial(has_whole_replies, number))
                    wait_until(is_writing)
                    boss.remove_model("changing")
            finally:
                done.set()
            for each in loads:
                each.result()

            (worker,) = boss.status().workers
            assert (worker.restarts, server.metric("layaway_router_failovers_total")) == (0, 0)
            maps = psutil.Process(worker.pid).memory_maps
            wait_until(lambda: not any(str(tmp_path / "hf") in each.path for each in maps()))
            boss.add_model("acme/changing", name="kept")
        print(f"whole replies: {dict(whole)}")
        assert min(whole.values()) >= ROUNDS

        hub.is_down = True
        with server, Client(server.address, api_key="boss") as boss:
            assert [model.name for model in boss.models()] == ["steady", "kept"]
            assert boss.generate("Hi", model="kept", temperature=0, max_tokens=2).ids
