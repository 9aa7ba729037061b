"""The console's chat across a reload, Back, full storage and a change of key."""

from playwright.sync_api import expect

from tests.support.browser import connection, sign_in, status
from tests.support.chat import TOY
from tests.support.stack import wait_until

STORED = "JSON.stringify([{...sessionStorage}, {...localStorage}])"


def test_a_reload_and_back_keep_the_conversation_the_draft_and_the_choices(chat, server):
    chat.button("System prompt").press("Enter")
    chat.page.keyboard.type("Be brief.")
    chat.device.select_option("cpu")
    chat.ask("say(<think>Hm.</think>**One**)")
    shown = chat.pane.get_by_role("log").text_content()

    def leave_and_come_back():
        chat.page.goto(f"{server.url}/health")
        chat.page.go_back()

    for draft, leave in [("Half a", chat.page.reload), ("Half a thought", leave_and_come_back)]:
        chat.box.fill(draft)
        leave()
        expect(chat.pane.get_by_role("log")).to_have_text(shown)
        expect(chat.box).to_have_value(draft)
        expect(chat.model).to_have_value(TOY)
        expect(chat.device).to_have_value("cpu")
        expect(chat.pane.locator("textarea.system")).to_have_value("Be brief.")
    chat.ask("say(Two)")
    assert (chat.sent[-1]["model"], chat.sent[-1]["device"]) == (TOY, "cpu")
    assert chat.sent[-1]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "say(<think>Hm.</think>**One**)"},
        {"role": "assistant", "content": "**One**", "reasoning_content": "Hm."},
        {"role": "user", "content": "say(Two)"},
    ]


def test_a_reload_keeps_what_a_running_reply_had_or_else_its_question(desk, server, gate):
    desk.model.select_option("held")
    desk.send("Go on without end")
    desk.page.reload()
    gate.touch()
    expect(desk.box).to_have_value("Go on without end")
    expect(desk.questions).to_have_count(0)

    desk.box.press("Enter")
    expect(desk.answers).not_to_be_empty()
    written = desk.answers.text_content()
    desk.page.reload()
    expect(desk.answers).to_contain_text(written)
    expect(desk.reply).to_contain_text("This reply stopped when you left the page.")
    wait_until(lambda: not status(server, "key")["in_flight"])


def test_full_storage_is_announced_before_and_after_a_reload(desk):
    desk.ask("say(Kept)")
    desk.page.reload()
    desk.page.evaluate("""() => {
        for (let size = 2 ** 23, item = 0; size >= 1; size /= 2) {
            try { sessionStorage.setItem(item++, "x".repeat(size)); } catch {}
        }
    }""")
    desk.ask("say(Lost)")
    expect(desk.notice).to_contain_text("storage is full, so a reload would lose the latest text")
    expect(desk.answers).to_have_text(["Kept", "Lost"])
    desk.page.reload()
    expect(desk.notice).to_contain_text("the latest text from before the reload is missing")
    expect(desk.answers).to_have_text(["Kept"])


def test_signing_out_in_mid_reply_leaves_nothing(chat, server):
    chat.model.select_option("held")
    chat.button("System prompt").click()
    chat.page.keyboard.type("secret orders")
    chat.send("A secret without end")
    expect(chat.answers).not_to_be_empty()
    chat.box.fill("secret draft")
    wait_until(lambda: "secret draft" in chat.page.evaluate(STORED))

    chat.page.get_by_role("button", name="Sign out").click()
    wait_until(lambda: not status(server, "key")["in_flight"])
    assert "secret" not in chat.page.content()
    expect(chat.box).to_have_value("")
    expect(chat.pane.locator("textarea.system")).to_have_value("")
    chat.page.reload()
    assert chat.page.evaluate(STORED) == "[{},{}]"


def test_a_key_that_is_refused_keeps_its_chat_until_another_signs_in(desk):
    desk.ask("say(secret)")

    def refuse_the_first_key(route):
        if route.request.headers["authorization"] == "Bearer key":
            route.fulfill(status=401, json={})
        else:
            route.continue_()

    desk.page.route("**/status", refuse_the_first_key)
    expect(connection(desk.page)).to_have_text("locked")
    expect(desk.answers).to_have_text(["secret"])
    sign_in(desk.page, "other")
    expect(connection(desk.page)).to_have_text("live")
    expect(desk.answers).to_have_count(0)
    desk.page.reload()
    assert "secret" not in desk.page.evaluate(STORED)
