"""An image's KV is found on the worker that has it, and moves with its conversation or reply."""

from contextlib import ExitStack, aclosing
from uuid import uuid4

import pytest

from layaway.shared.runtime.auth import Caller
from layaway.v1 import router_pb2
from tests.images.test_seeded_models import CAT, DOG, EACH_MODEL, SYSTEM, assert_exact, request
from tests.router.test_interruptions import disturbed, eager_moves, router_for  # noqa: F401
from tests.support.holds import HOLDABLE, held
from tests.support.pictures import noise
from tests.support.routing import worker
from tests.support.stack import wait_until


@pytest.fixture(scope="module")
def workers(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("pair")
    served = {name: models[name] for name in ("mrope", "hybrid", "window")}
    both = [worker(folder, name, served, preload=True, **HOLDABLE) for name in "ab"]
    with ExitStack() as stack:
        for each in both:
            stack.callback(each.start(wait=False).stop, 9)
        for each in both:
            wait_until(each._ready)
        yield both


def encoded(workers):
    return sum(each.metric("layaway_worker_encoded_images_total") for each in workers)


def about(model, image, *later_turns, **fields):
    return request(model, SYSTEM, ("user", image, "What is it?"), *later_turns, **fields)


def follow_up(model, image, **fields):
    return about(model, image, ("assistant", "A pet."), ("user", "Sure?"), **fields)


async def test_the_router_knows_which_worker_holds_which_image(workers):
    """The choice itself depends on measured speeds, so this checks what it is made from."""
    salt, holders = uuid4().hex, {"a": CAT, "b": DOG}

    async def cached_on(name, image):
        reply = await disturbed(router, follow_up("mrope", image, device=name, cache_salt=salt))
        [route] = reply.routes
        assert not route.moved_from
        return route.candidates[0].cached_tokens

    async with router_for(*workers) as router:
        for name, image in holders.items():
            await disturbed(router, about("mrope", image, device=name, cache_salt=salt))
        before = encoded(workers)
        cached = [await cached_on(name, image) for name, image in holders.items()]
        assert encoded(workers) == before
        assert min(cached) >= await cached_on("a", noise(9)) + 48


@EACH_MODEL
async def test_a_drained_workers_images_are_not_encoded_again(workers, models, model):
    salt = uuid4().hex
    async with router_for(*workers) as router:
        await disturbed(router, about(model, CAT, device="a", cache_salt=salt))
        before, drain = encoded(workers), router.gateway.operations.drain
        await drain(router_pb2.DrainRequest(worker="a"), Caller())
        try:
            reply = await disturbed(router, asked := follow_up(model, CAT, cache_salt=salt))
        finally:
            await drain(router_pb2.DrainRequest(worker="a", undo=True), Caller())
    assert (reply.result.worker, encoded(workers)) == ("b", before)
    last = [each for event in reply.events for each in event.token.logprobs][-1]
    assert_exact(workers[0], models, asked, last, reply.ids[:-1])


@EACH_MODEL
@pytest.mark.parametrize("how", ["paused", "moved"])
@pytest.mark.usefixtures("eager_moves")
async def test_a_reply_that_is_interrupted_goes_on_from_its_image(workers, models, model, how):
    asked = about(model, CAT, max_tokens=3500, cache_salt=uuid4().hex)
    before, ids, routes = encoded(workers), [], []
    with held(tokens=20):
        async with (
            router_for(*workers[: 2 if how == "moved" else 1]) as router,
            aclosing(router.gateway.generate(asked, Caller())) as events,
        ):
            async for event in events:
                routes += [event.route] if event.HasField("route") else []
                if event.token.ids and len(routes) > 1:
                    break
                if event.token.ids and not ids and how == "paused":
                    [running] = router._fleet.views[0].requests
                    running.pause()
                ids += event.token.ids
    assert (routes[1].failovers, bool(routes[1].moved_from)) == (0, how == "moved")
    assert_exact(workers[0], models, asked, event.token.logprobs[0], ids)
    for each in workers:
        wait_until(lambda it=each: not it.metric("layaway_worker_running_requests"))
    assert encoded(workers) == before + 1
