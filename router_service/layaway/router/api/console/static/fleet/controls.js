// Carries out the operator's commands, and says how each went.

import { call, onSignOut, refresh } from "../api.js";
import { element } from "../dom.js";
import { topic } from "../topic.js";

const SUCCESS_SHOWN_MS = 8000;
const MAX_NOTICES = 3;
/** A browser opens six connections to a server, and the status and the chat need one each. */
const MAX_COMMANDS = 4;

const changes = topic();
/** The commands under way, by name. Each has its `cancellation`, and may have `progress`. */
const pending = new Map();
let notices = [];
let lastNoticeId = 0;

export const onControlsChange = changes.listen;
export const pendingCommand = (name) => pending.get(name);

onSignOut(() => {
  for (const { cancellation } of pending.values()) cancellation.abort();
  notices = [];
  document.querySelector("dialog")?.remove();
});

/**
 * Runs `work({ post, report })`, unless a command of this name is under way. `post(rpc, body)` calls
 * the server, and `report(progress)` shows how far it is. What it returns or throws becomes a notice.
 */
export async function command(name, work) {
  if (pending.has(name)) return;
  const running = [...pending.values()].filter(({ cancellation }) => !cancellation.signal.aborted);
  if (running.length >= MAX_COMMANDS) {
    announce({ name, words: `${name}: ${MAX_COMMANDS} commands are under way. Try again when one has ended.`, failed: true });
    changes.publish();
    return;
  }
  const state = { cancellation: new AbortController() };
  const { signal } = state.cancellation;
  const post = (rpc, body) => call(`console/${rpc}`, { body, signal });
  const report = (progress) => {
    state.progress = progress;
    changes.publish();
  };
  pending.set(name, state);
  notices = notices.filter((each) => each.name !== name);
  changes.publish();
  const notice = await work({ post, report }).then(
    (words) => ({ words }),
    ({ message }) => ({ words: message, failed: true }));
  // The button must not be offered again before the page shows what it did.
  await refresh();
  pending.delete(name);
  if (notice.words && !signal.aborted) announce({ ...notice, name });
  changes.publish();
}

/**
 * A button for a command. It may stand for two that undo each other, and keeps the focus as it
 * changes between them, so `run` is given the label that it has when it is pressed.
 */
export function commandButton(label, subject, run) {
  const onclick = ({ currentTarget: { textContent: pressed } }) => run(`${pressed} ${subject}`, pressed);
  const name = `${label} ${subject}`;
  return element("button.plain.small",
    { type: "button", "data-key": subject, "aria-label": name, "aria-disabled": String(pending.has(name)), onclick },
    label);
}

/** Resolves to true if `action` is chosen. Without one, the dialog only informs. */
export function showDialog(title, content, action = "") {
  const closer = (selector, label, value) => element(selector, { type: "button", onclick: () => dialog.close(value) }, label);
  const dialog = element("dialog.card", { "aria-label": title },
    element("h2", title),
    content,
    element("footer", closer("button.plain", action ? "Cancel" : "Close", ""), action && closer("button.danger", action, action)));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    dialog.remove();
    resolve(dialog.returnValue !== "");
  }));
}

/** A failure stays until it is dismissed, or its command is tried again. */
function announce(notice) {
  const id = ++lastNoticeId;
  notices = [...notices, { ...notice, id }].slice(-MAX_NOTICES);
  if (!notice.failed) setTimeout(dismiss, SUCCESS_SHOWN_MS, id);
}

function dismiss(id) {
  notices = notices.filter((each) => each.id !== id);
  changes.publish();
}

export function noticesView() {
  return notices.map(({ id, words, failed }) => element(failed ? "div.notice.failed" : "div.notice", { "data-key": id },
    element("p", words),
    element("button.quiet.small", { type: "button", onclick: () => dismiss(id) }, "Dismiss")));
}

/** For an operator of a server with no keys, who has come from another machine. */
export function whyNoControls({ caller }) {
  const words = "This server has no operator's key, so its controls work only on its own machine.";
  return caller.operator && !caller.administrator && element("p.muted", { "data-key": "why" }, words);
}
