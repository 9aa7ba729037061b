// The conversation on the page. It follows new output, unless the reader has scrolled up.

import { copyButton, element, pill, update } from "../dom.js";
import { count, joined, plural, seconds } from "../format.js";
import { MarkdownView } from "./markdown/view.js";
import { noteView, replyNotes } from "./notes.js";
import { pictureView } from "./pictures.js";

const NEAR_END_PIXELS = 24;
/** A wait shows its length once it has taken this long. */
const LONG_WAIT_SECONDS = 2;

export class Transcript {
  #turns = element("div.turns");
  #empty = element("div.empty",
    element("p", "Ask anything"),
    element("p.muted", "Each reply shows which model wrote it, where it ran, and why."));
  #scroller = element("div.transcript", { role: "log", "aria-label": "Conversation", tabindex: 0 }, this.#empty, this.#turns);
  #jump = element("button.plain.small.jump", { type: "button", hidden: true }, "Jump to the latest");
  element = element("div.reading", this.#scroller, this.#jump);
  #views = [];
  #following = true;
  #scrolledTo = 0;
  #onRetry;

  constructor(onRetry) {
    this.#onRetry = onRetry;
    const resizes = new ResizeObserver(() => (this.#following ? this.follow() : this.#noteScrolling()));
    for (const each of [this.#scroller, this.#turns]) resizes.observe(each);
    this.#scroller.addEventListener("scroll", () => this.#noteScrolling());
    // Reasoning that is unfolded should be read from its start.
    this.#scroller.addEventListener("click", ({ target }) => target.closest("summary") && (this.#following = false));
    this.#jump.addEventListener("click", () => {
      this.#scroller.focus();
      this.follow();
    });
  }

  /** Only the last exchange can have changed, unless it has been replaced or others follow it. */
  show(exchanges) {
    const stale = this.#views.findIndex(({ reply }, index) => reply !== exchanges[index]?.reply);
    if (stale >= 0) for (const view of this.#views.splice(stale)) view.element.remove();
    const firstChanged = Math.max(0, this.#views.length - 1);
    for (let index = firstChanged; index < exchanges.length; index++) {
      this.#views[index] ??= new ExchangeView(exchanges[index], this.#turns);
      this.#views[index].show(index === exchanges.length - 1 && this.#onRetry);
    }
    this.#empty.hidden = exchanges.length > 0;
  }

  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#noteScrolling();
  }

  /** Output may grow before a scroll is reported, so only a move upwards ends the following. */
  #noteScrolling() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) this.#following = true;
    else if (scrollTop < this.#scrolledTo) this.#following = false;
    this.#scrolledTo = scrollTop;
    this.#jump.hidden = this.#following;
  }
}

class ExchangeView {
  #thought = new MarkdownView();
  #answer = new MarkdownView();
  #summary = element("summary");
  #reasoning = element("details.reasoning", this.#summary, this.#thought.element);
  #notes = element("div.notes");
  #footer = element("footer");

  constructor({ question, reply }, parent) {
    this.reply = reply;
    this.#answer.element.classList.add("answer");
    this.element = parent.appendChild(element("div.exchange",
      element("article.question", { "aria-label": "You" },
        question.pictures.length > 0 && element("div.pictures", question.pictures.map(pictureView)),
        question.text && element("p", question.text)),
      element("article.reply", { "aria-label": "Reply" }, this.#reasoning, this.#answer.element, this.#notes, this.#footer)));
  }

  show(onRetry) {
    const { reply } = this;
    const running = !reply.ending;
    const thinking = running && !reply.text;
    this.#reasoning.hidden = !reply.reasoning.trim();
    update(this.#summary, thinking ? "Thinking…" : thoughtInWords(reply));
    this.#thought.show(reply.reasoning, thinking);
    this.#answer.show(reply.text, running);
    // A screen reader then reads the answer once, and not token by token.
    this.#answer.element.ariaBusy = running;
    update(this.#notes, replyNotes(reply).map((note) => noteView(note)));
    if (running) update(this.#footer, progressView(reply));
    else update(this.#footer, originView(reply), actionsView(reply, onRetry));
  }
}

const thoughtInWords = ({ thoughtSeconds }) => (thoughtSeconds >= 1 ? `Thought for ${seconds(thoughtSeconds)}` : "Thought");

function progressView({ wait, model, attempts, text, reasoning }) {
  const writing = (text || reasoning) && [model, attempts.at(-1)?.worker].filter(Boolean).join(" on ");
  return element("p.progress",
    element("span", wait?.words ?? (writing || "Sending")),
    wait?.seconds >= LONG_WAIT_SECONDS && element("time", { "aria-hidden": "true" }, `${Math.floor(wait.seconds)} s`));
}

function originView({ model, attempts, timings, why }) {
  const figures = timings && joined(
    plural(timings.predicted_n, "token"),
    timings.predicted_per_second && `${count(timings.predicted_per_second)} tok/s`,
    timings.cache_n && `${count(timings.cache_n)} reused`);
  const worker = attempts.at(-1)?.worker;
  return element("div.origin",
    element("p", element("b", model), worker && pill(worker, "accent"), figures && element("span", figures)),
    why && element("p.why", `Why here: ${why}`));
}

function actionsView(reply, onRetry) {
  return element("div.actions",
    reply.text && copyButton(() => reply.text),
    element("a", { href: `#requests/${encodeURIComponent(reply.id)}` }, "Timeline"),
    onRetry && element("button.quiet.small", { type: "button", onclick: onRetry }, "Try again"));
}
