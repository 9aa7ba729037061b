// The chat pane.

import { call, events, onSignOut, onStatus } from "../api.js";
import { element, pill, update } from "../dom.js";
import { joined } from "../format.js";

const byId = (id) => document.getElementById(id);
let messages = [];
let running = null;

/** Follows new output, unless the reader has scrolled up. */
function following(change) {
  const view = byId("transcript");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function routeView({ route, timings }) {
  const facts = joined(
    `${timings.predicted_n} tokens`,
    timings.predicted_per_second && `${Math.round(timings.predicted_per_second)} tok/s`,
    timings.cache_n && `${timings.cache_n} reused`,
  );
  return [pill(route.worker, "accent"), facts, element("p", route.reason)];
}

async function ask(content) {
  const conversation = messages;
  const question = { role: "user", content };
  const reasoning = element("div.reasoning.muted");
  const text = element("div.text");
  const footer = element("footer.muted");
  const turn = element("div.turn.assistant.writing", reasoning, text, footer);
  byId("transcript").append(element("div.turn.user", element("div.text", content)), turn);
  byId("transcript").scrollTop = byId("transcript").scrollHeight;

  running = new AbortController();
  byId("send").textContent = "Stop";
  try {
    const body = { model: byId("model").value, messages: [...conversation, question], stream: true };
    const response = await call("v1/chat/completions", { body, signal: running.signal });
    const worker = decodeURIComponent(response.headers.get("x-layaway-worker"));
    following(() => footer.append(pill(worker, "accent")));
    for await (const chunk of events(response)) {
      following(() => {
        reasoning.append(chunk.choices[0].delta.reasoning_content ?? "");
        text.append(chunk.choices[0].delta.content ?? "");
        if (chunk.route) footer.replaceChildren(...routeView(chunk));
      });
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    following(() => footer.append(stopped ? "stopped" : element("p.error", error.message)));
    if (!stopped && !text.textContent) byId("prompt").value ||= content;
  }
  if (text.textContent) conversation.push(question, { role: "assistant", content: text.textContent });
  turn.classList.remove("writing");
  running = null;
  byId("send").textContent = "Send";
}

function clear() {
  running?.abort();
  messages = [];
  byId("transcript").replaceChildren();
}

function showModels(status) {
  const names = new Set(status.workers.flatMap((worker) => worker.models.map((model) => model.name)));
  const option = (text, value) => element("option", { value, "data-key": value }, text);
  update(byId("model"), option("Any model", ""), [...names].map((name) => option(name, name)));
}

/** Fills `pane`, a flex column whose height the page sets. */
export function mountChat(pane) {
  pane.append(
    element("div", { id: "transcript", role: "log" }),
    element("form", { id: "composer" },
      element("textarea", { id: "prompt", rows: 2, placeholder: "Ask something", "aria-label": "Message" }),
      element("div.row",
        element("select", { id: "model", "aria-label": "Model" }),
        element("button.quiet", { id: "clear", type: "button", onclick: clear }, "New chat"),
        element("button", { id: "send" }, "Send"))));
  onStatus(showModels);
  onSignOut(clear);

  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const content = byId("prompt").value.trim();
    if (running) {
      running.abort();
    } else if (content) {
      byId("prompt").value = "";
      ask(content);
    }
  });

  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) byId("composer").requestSubmit();
  });
}
