"""The console's chat pane, as a test uses it."""

from playwright.sync_api import expect

TOY = "<i>toy</i>"
"""A scripted model's name, which must stay text."""
PATIENT = {"stall_timeout": 600, "worker_wait": 600, "drain_timeout": 1}
"""A router's settings under which a step may be held for as long as a test takes."""


class Chat:
    def __init__(self, page, model=TOY):
        self.page = page
        self.pane = pane = page.locator("#chat")
        self.box = pane.get_by_label("Message", exact=True)
        self.model = pane.get_by_label("Model", exact=True)
        self.device = pane.get_by_label("Device", exact=True)
        self.notice = pane.get_by_role("alert")
        self.questions = pane.locator(".question")
        self.answers = pane.locator(".answer")
        self.reply = pane.locator(".reply").last
        self.progress = pane.locator(".progress span")
        self.sent = []
        """The bodies of the page's chat completions."""
        page.on("request", self._note)
        if model:
            self.model.select_option(model)

    def _note(self, request):
        if request.url.endswith("/v1/chat/completions"):
            self.sent.append(request.post_data_json)

    def button(self, name):
        return self.pane.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        with self.page.expect_request("**/v1/chat/completions"):
            self.box.press("Enter")

    def ask(self, text):
        """Sends, and waits for the reply's end."""
        self.send(text)
        self.wait()

    def wait(self):
        expect(self.button("Send")).to_be_visible()

    @property
    def history(self):
        """The contents of the latest request's messages."""
        return [message["content"] for message in self.sent[-1]["messages"]]
