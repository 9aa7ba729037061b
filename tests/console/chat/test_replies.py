"""The console's chat: replies, its controls, and the keyboard."""

import json
import re

from playwright.sync_api import expect

from tests.support.browser import MARKUP, PHONE, status
from tests.support.chat import TOY, Chat
from tests.support.stack import wait_until

CODE = 'if a < b:\n\tprint("**<b>**")'
LINES = "".join(f"Line {number}.\n\n" for number in range(60))


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_a_real_model_answers_and_the_reply_says_where_it_ran(desk):
    desk.model.select_option("smol")
    desk.ask("What is the capital of France? Answer in one word.")
    expect(desk.answers).not_to_be_empty()
    expect(desk.reply.locator(".origin")).to_contain_text(re.compile(r"^smolcpu\d+ tokens?"))


def test_a_reply_names_its_model_when_any_would_do_and_links_to_its_timeline(desk, server):
    desk.model.select_option("")
    desk.ask("say(Hello)")
    timeline = status(server, "key")["timelines"][0]
    expect(desk.reply.locator(".origin b")).to_have_text(timeline["model"])
    link = desk.reply.get_by_role("link", name="Timeline")
    expect(link).to_have_attribute("href", f"#requests/{timeline['request_id']}")
    expect(desk.model.locator("option", has_text="embedder")).to_have_count(0)


def test_markup_stays_text_wherever_it_appears(chat):
    chat.button("System prompt").click()
    chat.pane.get_by_role("textbox", name="System prompt").fill(MARKUP)
    chat.ask(f"say(<think>{MARKUP}</think>{MARKUP})")
    expect(chat.answers).to_have_text(MARKUP)
    expect(chat.reply.locator(".reasoning .markdown")).to_have_text(MARKUP)
    expect(chat.questions).to_contain_text(MARKUP)
    refusal = {"error": {"message": MARKUP, "code": "invalid_argument"}}
    chat.page.route("**/v1/chat/completions", lambda route: route.fulfill(status=400, json=refusal))
    chat.ask("Again")
    expect(chat.notice).to_contain_text(
        f"refused the message. Your message is back in the box.{MARKUP}"
    )
    assert chat.pane.locator("img, i, b:text-is('bold')").count() == 0
    assert chat.page.title() != "run"


def test_reasoning_is_folded_and_code_is_rendered_and_copied(chat):
    text = f"1. Run it:\n   - with `care`\n\n```py\n{CODE}\n{'wide ' * 60}\n```"
    chat.ask("say{{<think>Be **brief**.</think>" + text + "}}")
    thought = chat.reply.locator(".reasoning strong")
    expect(thought).to_have_text("brief")
    expect(thought).to_be_hidden()
    chat.reply.locator("summary").press("Enter")
    expect(thought).to_be_visible()

    expect(chat.answers.locator("ol > li > ul > li code")).to_have_text("care")
    expect(chat.answers.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    log = chat.pane.get_by_role("log")
    assert log.evaluate("log => log.scrollWidth <= log.clientWidth")

    chat.button("Copy code").press("Enter")
    wait_until(lambda: clipboard(chat.page) == f"{CODE}\n{'wide ' * 60}")
    chat.button("Copy").click()
    wait_until(lambda: clipboard(chat.page) == text)


def test_a_double_click_acts_once_and_an_early_stop_gives_the_question_back(chat, gate):
    chat.model.select_option("held")
    chat.box.fill("say(One)")
    chat.button("Send").dblclick()
    expect(chat.questions).to_have_text(["say(One)"])
    chat.box.fill("say(Two)")
    chat.button("Stop").dblclick()
    expect(chat.box).to_have_value("say(One)\n\nsay(Two)")
    expect(chat.questions).to_have_count(0)

    gate.touch()
    chat.ask("say(Three)")
    expect(chat.answers).to_have_text(["Three"])
    assert chat.history == ["say(Three)"]
    assert len(chat.sent) == 2


def test_escape_stops_the_work_and_what_was_shown_is_sent_on(desk, server):
    desk.model.select_option("held")
    desk.send("Go on without end")
    expect(desk.answers).not_to_be_empty()
    desk.box.fill("Not yet")
    desk.box.press("Enter")
    desk.box.press("Escape")
    expect(desk.reply).to_contain_text("You stopped this reply.")
    expect(desk.reply.locator(".origin")).to_have_text("heldcpu")
    expect(desk.box).to_have_value("Not yet")
    wait_until(lambda: not status(server, "key")["in_flight"])
    shown = desk.answers.text_content()
    desk.ask("say(x)")
    assert desk.history == ["Go on without end", shown, "say(x)"]
    expect(desk.reply.locator(".origin")).to_contain_text("reused")


def test_enter_sends_unless_it_is_shifted_or_confirms_a_composition(desk):
    desk.box.press("Enter")
    desk.page.keyboard.type("say(a")
    desk.box.press("Shift+Enter")
    devtools = desk.page.context.new_cdp_session(desk.page)
    devtools.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    enter = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13}
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", **enter})
    devtools.send("Input.insertText", {"text": "日本"})
    # This is how Safari reports that Enter.
    desk.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    desk.page.keyboard.type(")")
    desk.box.press("Enter")
    expect(desk.answers).to_have_text(["a\n日本"])
    assert [body["messages"][0]["content"] for body in desk.sent] == ["say(a\n日本)"]


def test_tab_reaches_every_control_in_order(desk):
    desk.ask("say(```\nx\n```)")
    desk.button("System prompt").focus()
    names = []
    for _ in range(12):
        desk.page.keyboard.press("Tab")
        names.append(desk.page.locator(":focus").evaluate("it => it.ariaLabel ?? it.textContent"))
    assert names == [
        *("New chat", "Conversation", "Copy code", "x", "Copy", "Timeline", "Try again"),
        *("Message", "Attach pictures", "Model", "Device", "Send"),
    ]


def test_try_again_and_new_chat_lose_nothing_by_mistake(chat, gate):
    chat.ask("say(Same)")
    chat.model.select_option("held")
    chat.button("Try again").click()
    chat.button("Stop").click()
    expect(chat.reply.locator(".origin b")).to_have_text(TOY)
    gate.touch()
    chat.button("Try again").press("Enter")
    expect(chat.reply.locator(".origin b")).to_have_text("held")
    expect(chat.answers).to_have_text(["Same"])
    assert chat.history == ["say(Same)"]

    chat.button("New chat").click()
    expect(chat.questions).to_have_count(0)
    chat.button("Undo").press("Enter")
    expect(chat.answers).to_have_text(["Same"])
    chat.button("New chat").press("Enter")
    chat.ask("say(Two)")
    assert chat.history == ["say(Two)"]
    expect(chat.notice).to_be_empty()


def test_a_full_context_says_so_and_what_to_do(chat):
    chat.model.select_option("small")
    chat.ask("Go on without end")
    expect(chat.reply).to_contain_text("filled the context of 256 tokens. Start a new chat, or")
    chat.ask("Go on")
    expect(chat.notice).to_contain_text("too long for this model. Start a new chat, or")
    expect(chat.box).to_have_value("Go on")
    expect(chat.questions).to_have_count(1)
    chat.button("Dismiss").press("Enter")
    expect(chat.notice).to_be_empty()
    expect(chat.box).to_be_focused()


def test_other_early_ends_are_told_apart_from_a_full_context(desk):
    desk.model.select_option("brief")
    desk.ask("say(0123456789)")
    expect(desk.reply).to_contain_text("max_tokens on the server is 4. Ask it to go on.")
    desk.ask("say()")
    expect(desk.reply).to_contain_text("The model ended without an answer.")

    events = [{"choices": [{"delta": {"content": "Half"}}]}, {"error": {"message": MARKUP}}]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    desk.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    desk.ask("Again")
    expect(desk.reply).to_contain_text(f"HalfThis reply is unfinished. The reply failed.{MARKUP}")


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(desk):
    desk.ask(f"say({LINES})")
    expect(desk.answers.get_by_text("Line 59.")).to_be_in_viewport()
    desk.button("New chat").click()
    desk.model.select_option("held")
    desk.send("An endless reply. " + LINES)
    expect(desk.answers).not_to_be_empty()
    log = desk.pane.get_by_role("log")
    log.evaluate("log => log.scrollTo(0, 0)")
    expect(desk.button("Jump to the latest")).to_be_visible()
    expect(desk.answers).not_to_have_text(desk.answers.text_content())
    assert log.evaluate("log => log.scrollTop") == 0
    desk.button("Jump to the latest").click()
    expect(desk.progress).to_be_in_viewport()
    desk.button("Stop").click()


def test_on_a_phone_the_message_box_is_in_reach_and_still(visit, server):
    chat = Chat(visit(server, "key", PHONE, has_touch=True, is_mobile=True))
    expect(chat.button("Send")).to_be_in_viewport(ratio=1)
    place = chat.box.bounding_box()
    chat.box.fill(f"say({LINES})")
    chat.button("Send").tap()
    expect(chat.reply.locator(".origin")).to_be_in_viewport()
    assert chat.box.bounding_box() == place

    chat.model.select_option("small")
    chat.box.fill("Too long for it")
    chat.box.press("Control+Enter")
    expect(chat.notice).to_contain_text("too long")
    assert chat.box.bounding_box() == place
    assert chat.page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    # An on-screen keyboard has no other way to break a line.
    chat.box.press("Enter")
    expect(chat.box).to_have_value("Too long for it\n")
