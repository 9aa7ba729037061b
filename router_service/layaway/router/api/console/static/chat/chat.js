// The chat pane. Each action changes the state, which is then shown and stored.

import { ApiError, onSignOut, onStatus } from "../api.js";
import { element, update } from "../dom.js";
import { Composer } from "./composer.js";
import {
  askAgain, askDraft, emptyChat, finish, interrupt, picturesToSend, questionsOf, requestBody, runningReply,
} from "./conversation.js";
import { whyNoPictures } from "./models.js";
import { failureNote, noteView } from "./notes.js";
import { MAX_PICTURES, PICTURE_LIMITS, readPicture } from "./pictures.js";
import { contextOf, followTimeline, streamReply } from "./reply.js";
import { loadChat, saveChat } from "./storage.js";
import { SystemPrompt } from "./system-prompt.js";
import { Transcript } from "./transcript.js";

const SAVE_DELAY_MS = 400;
const UNSAVED = {
  text: "The browser's storage is full, so a reload would lose the latest text. Copy what you need.",
  pictures: "The browser's storage is full, so a reload would lose some pictures. The text is kept.",
};
const LOST = "The browser's storage was full, so the latest text from before the reload is missing.";
const WITHDRAWN = "Your message is back in the box.";

export function mountChat(pane) {
  new ChatPane(pane);
}

class ChatPane {
  #chat;
  #status = null;
  #request = null;
  /** A note above the message box, until the next message. It may have an `undo`. */
  #notice = null;
  #unsaved = "";
  /** Files are read one after another, and a message waits for them. */
  #attaching = Promise.resolve();
  #frame = 0;
  #saveTimer = 0;

  #notices = element("div.notices", { role: "alert" });
  #transcript = new Transcript(() => this.#retry());
  #systemPrompt = new SystemPrompt((system) => this.#change({ system }));
  #composer = new Composer({
    write: (text) => this.#changeDraft({ text }),
    choose: (choice) => this.#change(choice),
    mayAttach: () => this.#takesPictures(),
    attach: (files) => this.#attach(files),
    detach: (id) => this.#changeDraft({ pictures: this.#chat.draft.pictures.filter((each) => each.id !== id) }),
    send: () => this.#send(),
    stop: () => this.#interrupt("stopped"),
  });

  constructor(pane) {
    const newChat = element("button.quiet.small", { type: "button", onclick: () => this.#startAnew() }, "New chat");
    pane.append(
      element("div.top", this.#systemPrompt.toggle, newChat), this.#systemPrompt.editor,
      this.#transcript.element, this.#notices, this.#composer.element);
    acceptDrops(pane, (files) => this.#attach(files));

    const { chat, behind } = loadChat();
    this.#chat = chat;
    // A tab that crashed, or was duplicated, has stored a reply that still ran.
    this.#interrupt("left");
    this.#say(behind ? { tone: "busy", words: LOST } : null);

    onStatus((status) => this.#follow(status));
    onSignOut(() => this.#forget());
    addEventListener("pagehide", () => {
      this.#interrupt("left");
      this.#save();
    });
  }

  #change(changes) {
    Object.assign(this.#chat, changes);
    this.#show();
  }

  #changeDraft(changes) {
    this.#change({ draft: { ...this.#chat.draft, ...changes } });
  }

  #say(notice) {
    this.#notice = notice;
    this.#show();
  }

  #follow(status) {
    this.#status = status;
    const reply = this.#chat.exchanges.at(-1)?.reply;
    if (reply && !reply.ending) {
      followTimeline(reply, status, this.#request.device);
      this.#showReply();
    } else if (reply?.ending === "length" && !reply.context) {
      // A worker's first reply can end before the status has its model's context.
      reply.context = contextOf(reply, status);
      this.#showReply();
    }
    this.#composer.showChoices(status, this.#chat);
  }

  async #send() {
    const earlier = this.#notice;
    await this.#attaching;
    // A picture was refused meanwhile, and the message may make no sense without it.
    if (this.#notice && this.#notice !== earlier) return;
    const { draft } = this.#chat;
    const { length } = picturesToSend(draft);
    if (length > MAX_PICTURES) {
      const words = `The message has ${length} pictures, so it wasn't sent. Remove ${length - MAX_PICTURES} of them.`;
      this.#say({ tone: "bad", words, detail: PICTURE_LIMITS });
    } else if (draft.text.trim() || length) {
      this.#ask(askDraft, [...questionsOf(this.#chat), draft]);
    }
  }

  #retry() {
    this.#ask(askAgain, questionsOf(this.#chat));
    this.#composer.focus();
  }

  /** `questions` are those that the request will carry. */
  async #ask(addReply, questions) {
    const chat = this.#chat;
    if (runningReply(chat)) return;
    const hasPictures = questions.flatMap(picturesToSend).length > 0;
    if (hasPictures && !this.#takesPictures("This chat has pictures, so nothing was sent.")) return;
    addReply(chat);
    const reply = runningReply(chat);
    this.#request = { device: chat.device, cancellation: new AbortController() };
    const { signal } = this.#request.cancellation;
    this.#say(null);
    this.#transcript.follow();
    try {
      const reason = await streamReply(reply, requestBody(chat), signal, () => this.#showReply());
      if (signal.aborted) return;
      reply.context = contextOf(reply, this.#status);
      finish(chat, reason);
      this.#show();
    } catch (error) {
      if (signal.aborted) return;
      this.#fail(reply, error);
    }
  }

  #fail(reply, error) {
    if (!(error instanceof ApiError)) reportError(error);
    const note = (reply.failure = failureNote(error));
    const result = this.#interrupt("failed");
    if (result === "restored") this.#say(note);
    if (result === "withdrawn") this.#say({ ...note, words: `${note.words} ${WITHDRAWN}` });
  }

  #interrupt(ending) {
    if (!runningReply(this.#chat)) return null;
    this.#request?.cancellation.abort();
    const result = interrupt(this.#chat, ending);
    this.#show();
    return result;
  }

  #startAnew() {
    this.#interrupt("stopped");
    const { exchanges } = this.#chat;
    this.#composer.focus();
    if (!exchanges.length) return;
    this.#chat.exchanges = [];
    this.#say({ words: "The last chat was cleared.", undo: () => (this.#chat.exchanges = exchanges) });
  }

  #forget() {
    this.#request?.cancellation.abort();
    this.#chat = emptyChat();
    this.#status = null;
    this.#say(null);
    this.#save();
  }

  /** Says why, if the chosen model doesn't. */
  #takesPictures(detail = "") {
    const words = whyNoPictures(this.#status, this.#chat);
    if (words) this.#say({ tone: "bad", words, detail });
    return !words;
  }

  #attach(files) {
    if (!this.#takesPictures()) return;
    const chat = this.#chat;
    this.#attaching = this.#attaching.then(async () => {
      const refusals = new Set();
      for (const file of files) await addPicture(chat, file).catch(({ message }) => refusals.add(message));
      // Someone else may have signed in meanwhile.
      if (chat !== this.#chat) return;
      this.#say(refusals.size ? { tone: "bad", words: [...refusals].join(" "), detail: PICTURE_LIMITS } : null);
    });
  }

  #show() {
    const chat = this.#chat;
    this.#systemPrompt.show(chat.system);
    this.#transcript.show(chat.exchanges);
    this.#composer.showDraft(chat.draft, Boolean(runningReply(chat)));
    this.#composer.showChoices(this.#status, chat);
    this.#showNotices();
    this.#saveSoon();
  }

  /** At most once a frame, however fast the tokens come. */
  #showReply() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.#transcript.show(this.#chat.exchanges);
    });
    this.#saveSoon();
  }

  #showNotices() {
    const notice = this.#notice;
    const close = { type: "button", onclick: () => this.#closeNotice() };
    const button = notice?.undo
      ? element("button.quiet.small", close, "Undo")
      : element("button.quiet.small.dismiss", { ...close, "aria-label": "Dismiss" }, "×");
    update(this.#notices,
      notice && noteView(notice, button),
      this.#unsaved && noteView({ tone: "busy", words: UNSAVED[this.#unsaved] }));
  }

  #closeNotice() {
    this.#notice.undo?.();
    this.#say(null);
    this.#composer.focus();
  }

  #saveSoon() {
    this.#saveTimer ||= setTimeout(() => this.#save(), SAVE_DELAY_MS);
  }

  #save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = 0;
    this.#unsaved = saveChat(this.#chat);
    this.#showNotices();
  }
}

async function addPicture(chat, file) {
  if (chat.draft.pictures.length >= MAX_PICTURES) throw new Error("The message has no room for more pictures.");
  const picture = await readPicture(file);
  chat.draft.pictures.push(picture);
}

function acceptDrops(pane, onFiles) {
  for (const type of ["dragover", "dragleave", "drop"]) {
    pane.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      pane.classList.toggle("dropping", type === "dragover");
      if (type === "drop") onFiles([...event.dataTransfer.files]);
    });
  }
}
