"""What an engine does when its backend fails, its cache is full, or a grammar is slow."""

import re
import threading

import numpy as np
import pytest

from layaway.shared.errors import InvalidArgument, Unavailable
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


def engine_on(context, folder, speculator=None, **options):
    store, speed = StateStore(folder, 0, 0), SpeedModel(1, 0.1, 0.1)
    return LlmEngine(
        context, BACKEND.inspect(), store, speed, prefill_chunk=8, speculator=speculator, **options
    )


def generation(token, **fields):
    request = wire.read_request(
        chat(token_ids=[token], temperature=0, **fields), SamplingDefaults()
    )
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


def test_a_freed_slot_goes_to_a_share_that_has_none_and_else_to_the_oldest_job(tmp_path):
    engine = engine_on(ScriptedBackend(ModelSettings(**scripted())).activate(0), tmp_path)
    jobs = [generation(97 + number) for number in range(9)]
    for job, share in zip(jobs, "aaaaaabbc", strict=True):
        job.share = share
        engine.submit(job)
        engine.admission.admit()
    started = []
    for job in jobs[:3]:
        engine.cancel(job)
        started += engine.admission.admit()
    assert started == [jobs[6], jobs[8], jobs[4]]


def test_a_shares_reply_does_not_cost_its_auxiliary_job_its_turn(tmp_path):
    engine = engine_on(ScriptedBackend(ModelSettings(**scripted())).activate(0), tmp_path)
    jobs = [generation(97), *(LogprobsJob([98] * 20) for _ in range(3))]
    for job, share in zip(jobs, "abab", strict=True):
        job.share = share
        engine.submit(job)
        engine.admission.admit()
    engine.cancel(jobs[1])
    assert engine.admission.admit() == [jobs[2]]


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
    speculator.costs(0).seconds = lambda tokens: 1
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


class SlowGrammar:
    """Holds the job's masks back until `release` is set."""

    def __init__(self, folder, monkeypatch, **fields):
        self.release, self.woken = threading.Event(), threading.Event()
        self.engine = engine_on(BACKEND.activate(0), folder, wake=self.woken.set)
        self.job, self.error = generation(97, **fields), None
        prepare = self.job.reply.prepare

        def slowly():
            assert self.release.wait(30)
            if self.error:
                raise self.error
            prepare()

        monkeypatch.setattr(self.job.reply, "prepare", slowly)
        self.engine.submit(self.job)

    def finish(self):
        self.release.set()
        while not self.job.ended:
            if not self.engine.step():
                assert self.woken.wait(30)
                self.woken.clear()


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_slow_grammar_holds_up_only_its_own_reply(tmp_path, monkeypatch, logprobs):
    fields = {"constraint": {"regex": "[a-z]{3} is [a-z]{3}"}, "logprobs": logprobs}
    slow = SlowGrammar(tmp_path, monkeypatch, **fields)
    other = generation(98, max_tokens=20, ignore_eos=True)
    slow.engine.submit(other)
    while slow.engine.step():
        pass
    assert (len(other.reply.tokens), len(slow.job.reply.tokens)) == (20, 1)

    slow.finish()
    usual = SlowGrammar(tmp_path, monkeypatch, **fields)
    usual.finish()
    assert slow.job.error is None
    assert re.fullmatch(fields["constraint"]["regex"], slow.job.reply.whole().text)
    assert slow.job.reply.tokens == usual.job.reply.tokens


def test_a_grammar_that_fails_late_ends_its_reply_with_the_reason(tmp_path, monkeypatch):
    slow = SlowGrammar(tmp_path, monkeypatch, constraint={"regex": "[a-z]{9}"})
    slow.engine.step()
    slow.error = InvalidArgument("too much work")
    slow.finish()
    assert (slow.job.error, slow.engine.fault) == (slow.error, None)
    assert not slow.engine.admission.jobs


def test_a_draft_is_cut_where_the_grammar_is_slow(tmp_path, monkeypatch):
    slow = SlowGrammar(tmp_path, monkeypatch, constraint={"regex": "[a-z]{9}"})
    rows = np.zeros((3, BACKEND.vocabulary.size), np.float32)
    rows[:, 97] = 1
    assert slow.job.consume(rows, [97, 97]) == 0
    assert slow.job.reply.tokens == [97]
    slow.release.set()


def test_a_long_run_of_forced_tokens_is_taken_in_turns(tmp_path, monkeypatch):
    monkeypatch.setattr("layaway.worker.engine.generation._GRAMMAR_SECONDS", 0)
    slow = SlowGrammar(tmp_path, monkeypatch, constraint={"regex": "[a-z]x{40}"})
    slow.release.set()
    slow.engine.step()
    slow.job.preparing.result()
    slow.engine.step()
    assert len(slow.job.reply.tokens) <= 3
    slow.finish()
    assert slow.job.reply.whole().text[1:] == "x" * 40
