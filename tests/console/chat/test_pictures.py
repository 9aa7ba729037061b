"""Pictures in the console's chat."""

import base64
import io
import re

from PIL import Image
from playwright.sync_api import expect

from layaway.shared import limits
from tests.support import pictures
from tests.support.browser import MARKUP
from tests.support.chat import TOY, Chat

CIRCLE = pictures.shape("red", "circle")
ANSWERED = re.compile(r"^seeingcpu\d+ token")
"""The model's weights and the seed are random, so any token may be its last."""
HAND_OVER = """(target, [type, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


def file(name, data=CIRCLE, kind="image/png"):
    return {"name": name, "mimeType": kind, "buffer": data}


def attach(chat, *files):
    with chat.page.expect_file_chooser() as choosing:
        chat.button("Attach pictures").press("Enter")
    choosing.value.set_files(files)


def attached(chat):
    return chat.pane.get_by_label("Attached pictures").get_by_role("img")


def sent_pictures(chat):
    parts = [part for content in chat.history if isinstance(content, list) for part in content]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_pictures_are_attached_pasted_dropped_removed_and_kept(visit, server, size):
    chat = Chat(visit(server, "key", size), "seeing")
    pasted, dropped = pictures.noise(1), pictures.noise(2)
    attach(chat, file(MARKUP), file("spare.png"))
    expect(attached(chat)).to_have_count(2)
    chat.box.evaluate(HAND_OVER, ["paste", "pasted.png", list(pasted)])
    chat.pane.get_by_role("log").evaluate(HAND_OVER, ["drop", "dropped.png", list(dropped)])
    expect(attached(chat)).to_have_count(4)
    chat.button("Remove spare.png").press("Enter")
    chat.page.reload()
    expect(attached(chat).first).to_have_attribute("alt", MARKUP)

    chat.ask("What are these?")
    expect(chat.reply.locator(".origin")).to_contain_text(ANSWERED)
    expect(attached(chat)).to_have_count(0)
    chat.page.reload()
    expect(chat.questions.get_by_role("img")).to_have_count(3)
    chat.ask("And now?")
    assert sent_pictures(chat) == [CIRCLE, pasted, dropped]


def test_a_large_photo_is_turned_upright_and_scaled_down(desk):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = pictures.saved(Image.new("RGB", (4096, 1024), "blue"), "JPEG", exif=exif)
    desk.model.select_option("seeing")
    attach(desk, file("photo.jpg", photo, "image/jpeg"))
    expect(attached(desk)).to_have_count(1)
    desk.ask("")
    expect(desk.reply.locator(".origin")).to_contain_text(ANSWERED)
    assert Image.open(io.BytesIO(sent_pictures(desk)[0])).size == (512, 2048)


def test_each_refused_file_is_named_with_its_reason_and_the_rest_are_kept(desk, tmp_path):
    files = {
        "drawing.svg": b"<svg xmlns='http://www.w3.org/2000/svg'/>",
        "damaged.png": b"not a picture",
        "heavy.png": CIRCLE.ljust((20 << 20) + 1, b"\0"),
        "vast.png": pictures.declaring(8000, limits.MAX_IMAGE_PIXELS // 8000 + 1),
    } | {f"{number}.png": CIRCLE for number in range(9)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    desk.model.select_option("seeing")
    attach(desk, *(tmp_path / name for name in files))
    expect(desk.notice).to_contain_text(
        "drawing.svg isn't a PNG, JPEG, WebP or GIF. damaged.png can't be read as a picture. "
        "heavy.png is larger than 20 MiB. vast.png has more than 52 million pixels. "
        "The message has no room for more pictures.Up to 8 pictures"
    )
    expect(attached(desk)).to_have_count(8)


def test_a_message_isnt_sent_when_the_picture_that_it_waited_for_is_refused(desk):
    desk.model.select_option("seeing")
    desk.box.fill("What is this?")
    desk.box.evaluate(f"""(box) => {{
        ({HAND_OVER})(box, ["paste", "broken.png", [1, 2, 3]]);
        box.dispatchEvent(new KeyboardEvent("keydown", {{ key: "Enter", bubbles: true }}));
    }}""")
    expect(desk.notice).to_contain_text("broken.png")
    expect(desk.box).to_have_value("What is this?")
    expect(desk.questions).to_have_count(0)


def test_a_model_that_reads_only_text_gets_no_pictures(desk):
    refusal = f"{TOY} doesn't read pictures, but seeing on cpu does."
    expect(desk.button("Attach pictures")).to_be_disabled()
    desk.box.evaluate(HAND_OVER, ["paste", "pasted.png", list(CIRCLE)])
    expect(desk.notice).to_contain_text(refusal)
    expect(attached(desk)).to_have_count(0)

    desk.model.select_option("seeing")
    attach(desk, file("circle.png"))
    expect(attached(desk)).to_have_count(1)
    desk.model.select_option(TOY)
    desk.box.press("Enter")
    expect(desk.notice).to_contain_text(f"{refusal}This chat has pictures, so nothing was sent.")
    assert desk.sent == []
    desk.model.select_option("")
    desk.ask("What is it?")
    expect(desk.reply.locator(".origin b")).to_have_text("seeing")


def test_try_again_takes_no_account_of_the_drafts_pictures(desk):
    desk.ask("say(Same)")
    desk.model.select_option("seeing")
    attach(desk, file("circle.png"))
    expect(attached(desk)).to_have_count(1)
    desk.model.select_option(TOY)
    with desk.page.expect_request("**/v1/chat/completions"):
        desk.button("Try again").click()
    desk.wait()
    assert desk.history == ["say(Same)"]
    expect(desk.notice).to_be_empty()
    expect(attached(desk)).to_have_count(1)


def test_a_withdrawn_question_keeps_every_picture_and_too_many_are_refused(desk):
    desk.model.select_option("seeing")
    desk.ask("Hello")
    held = []
    desk.page.route("**/v1/chat/completions", lambda route: held.append(route))
    attach(desk, *(file(f"{number}.png") for number in range(8)))
    expect(attached(desk)).to_have_count(8)
    desk.send("First")
    attach(desk, file("8.png"), file("9.png"))
    expect(attached(desk)).to_have_count(2)
    desk.box.fill("Second")
    desk.button("Stop").click()
    expect(attached(desk)).to_have_count(10)

    desk.box.press("Enter")
    expect(desk.notice).to_contain_text(
        "The message has 10 pictures, so it wasn't sent. Remove 2 of them.Up to 8 pictures"
    )
    assert len(desk.sent) == 2
    expect(desk.box).to_have_value("First\n\nSecond")
    expect(attached(desk)).to_have_count(10)

    with desk.page.expect_request("**/v1/chat/completions"):
        desk.button("Try again").click()
    assert desk.history == ["Hello"]
    desk.button("Stop").click()

    for name in ("0.png", "9.png"):
        desk.button(f"Remove {name}").press("Enter")
    desk.send("Both")
    assert len(sent_pictures(desk)) == 8
    desk.button("Stop").click()
    expect(attached(desk)).to_have_count(8)


def test_a_picture_that_storage_has_no_room_for_is_announced_and_then_marked(desk):
    desk.page.evaluate("sessionStorage.setItem('filler', 'x'.repeat(5 * 2 ** 20 - 10_000))")
    desk.model.select_option("seeing")
    attach(desk, file("noise.png", pictures.noise(0, (128, 128))))
    expect(desk.notice).to_contain_text("a reload would lose some pictures. The text is kept.")
    desk.ask("What is it?")
    assert len(sent_pictures(desk)) == 1
    desk.page.reload()
    expect(desk.questions).to_contain_text("noise.png didn't fit into the browser's storage")
    desk.ask("And now?")
    assert desk.history[0] == "What is it?"


def test_a_request_over_the_routers_limit_is_refused_before_it_is_sent(desk):
    refuse = """async size => {
        const { streamReply } = await import("./static/chat/reply.js");
        const asking = streamReply({}, "x".repeat(size - 2), AbortSignal.abort());
        return asking.catch(error => error.message);
    }"""
    assert desk.page.evaluate(refuse, limits.MESSAGE_BYTES + 1).startswith("A request may have 16")
    assert "aborted" in desk.page.evaluate(refuse, limits.MESSAGE_BYTES)
