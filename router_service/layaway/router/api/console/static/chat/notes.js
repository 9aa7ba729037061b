// What the chat says about a reply's journey and its end, and about failures.
// A note is `{tone, words, detail}`. Its tone is "accent", "busy", "bad" or none.

import { element } from "../dom.js";
import { count, plural } from "../format.js";

/** The outcomes of an attempt whose worker died, failed or left. */
const LOSSES = ["unavailable", "cancelled", "internal"];
const MORE_CONTEXT = "Start a new chat, or choose a model with a longer context.";

/** By the error's code. */
const FAILURES = {
  context_length_exceeded: `The conversation is too long for this model. ${MORE_CONTEXT}`,
  too_large: "The conversation is too large to send. Shorten the message, or start a new chat.",
  resource_exhausted: "The server is busy. Try again in a moment.",
  unavailable: "No worker can answer right now. Try again in a moment.",
  model_unavailable: "The model's files can't be fetched right now. Try again later.",
  failed_precondition: "The model can't be loaded.",
  model_not_found: "The server doesn't have this model now. Choose another, or try again later.",
  not_found: "The model can't be found there. Choose another model or device.",
  no_chat_template: "This model can't chat. Choose another.",
  invalid_api_key: "The server no longer takes your key.",
};

export function noteView({ tone = "", words, detail }, ...actions) {
  return element(`div.note.${tone}`, element("div", element("p", words), detail && element("p.detail", detail)), actions);
}

export function failureNote({ status, code, message }) {
  if (!status) return { tone: "bad", words: `${message} Check that it is running, and try again.` };
  const otherwise = status >= 400 && status < 500 ? "The server refused the message." : "The reply failed.";
  return { tone: "bad", words: FAILURES[code] ?? otherwise, detail: message };
}

export function replyNotes(reply) {
  const moves = reply.attempts.slice(1).map((next, index) => moveInWords(reply.attempts[index], next.worker));
  return [...moves.filter(Boolean).map((words) => ({ tone: "accent", words })), endingNote(reply)].filter(Boolean);
}

/** Empty after a refusal, when nothing had begun, and after a pause in one place. */
function moveInWords({ worker: from, outcome, predicted_n: tokens }, to) {
  const after = tokens ? ` after ${plural(tokens, "token")}` : "";
  if (LOSSES.includes(outcome)) {
    if (from === to) return `${from} was lost${after}. The reply went on when it came back.`;
    return `Moved from ${from} to ${to}${after}, because ${from} was lost.`;
  }
  return ["moved", "paused"].includes(outcome) && from !== to ? `Moved from ${from} to ${to}${after}.` : "";
}

function endingNote(reply) {
  switch (reply.ending) {
    case "length":
      return { tone: "busy", words: cutInWords(reply) };
    case "stopped":
      return { words: "You stopped this reply." };
    case "left":
      return { words: "This reply stopped when you left the page." };
    case "failed":
      return { ...reply.failure, words: `This reply is unfinished. ${reply.failure.words}` };
    case "stop":
      return !reply.text.trim() && { words: "The model ended without an answer." };
    default:
      return null;
  }
}

/** The chat sets no `max_tokens`, so a reply that is cut well before the context met the model's default. */
function cutInWords({ timings, context }) {
  if (!context) return "Cut off: the reply reached the model's limit.";
  const used = timings.cache_n + timings.prompt_n + timings.predicted_n;
  if (used < context - 1) {
    return `Cut off: this model's max_tokens on the server is ${count(timings.predicted_n)}. Ask it to go on.`;
  }
  return `Cut off: the conversation has filled the context of ${plural(context, "token")}. ${MORE_CONTEXT}`;
}
