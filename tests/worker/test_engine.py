"""What an engine does when its backend fails, or its cache is full, between two steps."""

from layaway.shared.errors import Unavailable
from layaway.shared.settings.models import ModelSettings, SamplingDefaults
from layaway.worker.api import wire
from layaway.worker.engine.engine import LlmEngine
from layaway.worker.engine.generation import GenerationJob
from layaway.worker.engine.pooling import LogprobsJob
from layaway.worker.engine.speed import SpeedModel
from layaway.worker.engine.starvation import end_starvation
from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.kv_cache.store import StateStore
from layaway.worker.reply import ReplyFactory
from layaway.worker.speculation.draft_model import DraftModel
from layaway.worker.speculation.speculator import Speculator
from tests.support.scripted import ScriptedBackend, scripted
from tests.support.vocabulary import chat

CONTEXT = 96
BACKEND = ScriptedBackend(ModelSettings(**scripted(ctx=CONTEXT, settings={"kv_tokens": CONTEXT})))


def engine_on(context, folder, speculator=None):
    store, speed = StateStore(folder, 0, 0), SpeedModel(1, 0.1, 0.1)
    return LlmEngine(
        context, BACKEND.inspect(), store, speed, prefill_chunk=8, speculator=speculator
    )


def generation(token):
    request = wire.read_request(chat(token_ids=[token], temperature=0), SamplingDefaults())
    return GenerationJob(
        ReplyFactory(BACKEND.vocabulary).open(request, CONTEXT), CacheKey("", b"1" * 16)
    )


def test_a_backend_that_fails_during_a_cancellation_ends_every_job_and_not_the_thread(tmp_path):
    context = BACKEND.activate(0)
    engine = engine_on(context, tmp_path)
    scoring, generating = LogprobsJob([97] * 20), generation(98)
    for job in (scoring, generating):
        engine.submit(job)
    engine.admission.admit()

    def fail(sequence, length):
        raise OSError("the device is lost")

    context.trim = fail
    engine.cancel(scoring)
    assert "the device is lost" in engine.fault
    assert (scoring.ended, type(generating.error)) == (True, Unavailable)


def test_a_pool_with_no_room_for_its_copy_is_emptied_and_the_reply_goes_on(tmp_path):
    context = ScriptedBackend(ModelSettings(**scripted(ctx=CONTEXT, first_cells=20))).activate(0)
    resize, refusals = context.resize, []
    context.resize = lambda cells: refusals.append(cells) if context.used else resize(cells)
    engine, job = engine_on(context, tmp_path), generation(97)
    engine.submit(job)
    while engine.step():
        pass
    assert (engine.admission.starved, job.ended) == (job, False)
    refusals.clear()
    assert (engine.step(), refusals) == (False, [])  # Waiting doesn't ask the device at each step.
    end_starvation([engine])
    while engine.step():
        pass
    assert (job.ended, job.error, len(job.tokens) > 21) == (True, None, True)


def test_a_preempted_reply_gives_back_its_room_in_the_draft_model(tmp_path):
    drafts = BACKEND.activate(0)
    speculator = Speculator(1, DraftModel(drafts, CONTEXT, clock=float))
    speculator.costs.seconds = lambda tokens: 1
    engine = engine_on(BACKEND.activate(0), tmp_path, speculator)
    older, later = generation(97), generation(98)
    for job in (older, later):
        engine.submit(job)
    engine.step()
    its_drafts = drafts.sequences[later.sequence]
    assert its_drafts
    while not engine.totals.preemptions:
        assert engine.step()
    assert (later.sequence, its_drafts) == (None, [])
