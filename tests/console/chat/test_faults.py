"""The console's chat while it waits, and when workers or the router go away."""

import signal

import pytest
from playwright.sync_api import expect

from tests.support import routing
from tests.support.browser import DESKTOP, PHONE, connection, status
from tests.support.chat import PATIENT, Chat
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

NAMES = ("<b>east</b>", "west")
SENTENCE = "The first half, and the second half."
NO_DRAFTS = {"sampling": {"speculation": False}}
"""Otherwise a scripted fault strikes as soon as its byte is drafted."""


@pytest.fixture
def pair(tmp_path):
    """Two workers with the model `m`. Only the first to meet `hang(N)` hangs."""
    (gate := tmp_path / "gate").touch()
    models = {"m": scripted(step_gate=gate, once=tmp_path / "once", settings=NO_DRAFTS)}
    workers = [routing.worker(tmp_path / str(n), name, models) for n, name in enumerate(NAMES)]
    with routing.fleet(tmp_path, workers, **PATIENT) as router:
        wait_until(lambda: [each["health"] for each in status(router)["workers"]] == ["ready"] * 2)
        router.gate, router.workers = gate, dict(zip(NAMES, workers, strict=True))
        yield router


def test_a_reply_says_that_it_moved_when_its_worker_is_killed(visit, pair, size):
    chat = Chat(visit(pair, size=size), "m")
    for name in NAMES:
        chat.device.select_option(name)
        chat.ask("say(Here.)")
        expect(chat.reply.locator(".pill")).to_have_text(name)
    chat.device.select_option("")
    chat.send(f"say({SENTENCE}) hang(15)")
    expect(chat.answers.last).to_contain_text("The first")
    wait_until((pair.folder / "once").exists)
    first = status(pair)["decisions"][0]["route"]["worker"]
    (second,) = set(NAMES) - {first}

    pair.gate.unlink()
    pair.workers[first].stop(signal.SIGKILL)
    note = chat.reply.locator(".note")
    expect(note).to_have_text(f"Moved from {first} to {second}, because {first} was lost.")
    expect(chat.progress).to_have_text(f"Reading the conversation on {second}")
    pair.gate.touch()
    chat.wait()
    chat.page.reload()
    expect(chat.answers.last).to_have_text(SENTENCE)
    tokens = status(pair)["decisions"][1]["generated_tokens"]
    expect(note).to_have_text(
        f"Moved from {first} to {second} after {tokens} tokens, because {first} was lost."
    )
    expect(chat.reply.locator(".pill")).to_have_text(second)
    expect(chat.device.locator("option", has_text=first)).to_have_text(f"{first} (unavailable)")
    expect(note).to_be_in_viewport()


def test_the_choice_stays_through_an_outage_which_gets_plain_words(visit, tmp_path):
    endless = scripted("chosen", ctx=100_000, step_seconds=0.02)
    other = routing.worker(tmp_path, "other", {"other": scripted("other")})
    chosen = routing.worker(tmp_path, "chosen", {"chosen": endless})
    with routing.fleet(tmp_path, [other, chosen], worker_wait=1, stall_timeout=600) as router:
        desk, phone = chats = [Chat(visit(router, size=it), "chosen") for it in (DESKTOP, PHONE)]
        desk.send("Go on without end")
        expect(desk.answers).not_to_be_empty()
        router.stop(signal.SIGKILL)
        expect(desk.reply).to_contain_text("unfinished. The connection to the server was lost.")
        chosen.stop(signal.SIGKILL)
        for chat in chats:
            chat.ask("say(Back)")
            expect(chat.notice).to_contain_text("The server can't be reached. Check that it is")
            expect(chat.box).to_have_value("say(Back)")

        router.start()
        phone.page.reload()
        for chat in chats:
            expect(connection(chat.page)).to_have_text("live")
            options = ["Any model", "other", "chosen (unavailable)"]
            expect(chat.model.locator("option")).to_have_text(options)
            expect(chat.model).to_have_value("chosen")
        phone.ask("say(Back)")
        expect(phone.notice).to_contain_text("The server doesn't have this model now.")

        chosen.start()
        for chat in chats:
            expect(chat.model.locator("option:checked")).to_have_text("chosen")
            chat.ask("say(Back)")
            expect(chat.answers.last).to_have_text("Back")
            expect(chat.reply.locator(".origin b")).to_have_text("chosen")

        chosen.stop(signal.SIGKILL)
        desk.ask("say(Gone again)")
        expect(desk.notice).to_contain_text("No worker can answer right now.")


def test_the_first_answer_shows_starting_loading_and_queued(visit, tmp_path, size):
    """The first request starts the worker. Each stage is held open by a file."""
    start, load, step = (tmp_path / name for name in ("start", "load", "step"))
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        f"while 'layaway.worker' in sys.orig_argv and not os.path.exists({str(start)!r}):\n"
        "    time.sleep(0.01)\n"
    )
    step.touch()
    models = {
        "m": scripted(ctx=100_000, slots=1, step_seconds=0.02, load_gate=load, step_gate=step)
    }
    server = Process(tmp_path, "serve", "--device=cpu", models=models, **PATIENT)
    server.env["PYTHONPATH"] += f":{tmp_path}"
    with server:
        first, second = (Chat(visit(server, size=size), "m") for _ in range(2))
        first.send("Go on without end")
        expect(first.progress).to_have_text("Starting cpu")
        start.touch()
        expect(first.progress).to_have_text("Loading m on cpu")
        load.touch()
        expect(first.progress).to_have_text("m on cpu")
        step.unlink()
        second.send("say(Second)")
        expect(second.progress).to_have_text("Queued for a free slot")
        first.button("Stop").click()
        step.touch()
        expect(second.answers).to_have_text("Second")
        expect(second.progress).to_have_count(0)
