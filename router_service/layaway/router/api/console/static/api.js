// The page's one way to the router: its key, its calls, and the status that it polls.

import { topic } from "./topic.js";

const KEY_ITEM = "layaway-key";
const POLL_MS = 1000;
const STATUS_TIMEOUT_MS = 10_000;

/** `status` is HTTP's, or 0 if no answer came. `code` is that of the router's error object. */
export class ApiError extends Error {
  constructor(message, status = 0, code = "") {
    super(message);
    Object.assign(this, { status, code });
  }
}

const statuses = topic();
const connections = topic();
const signOuts = topic();

/** Each answer of `/status`. */
export const onStatus = statuses.listen;
/** "live", "busy", "offline" or "locked", after each poll. */
export const onConnection = connections.listen;
/** The person has left, or another has signed in: forget all that is theirs. */
export const onSignOut = signOuts.listen;

let key = sessionStorage.getItem(KEY_ITEM) ?? "";
let lastAsked = 0;
let lastShown = 0;

export const hasKey = () => key !== "";

/** Posts `body` as JSON, or gets if there is none. Throws ApiError, or the signal's reason. */
export async function call(path, { body, signal, headers = {}, withKey = key } = {}) {
  const options = { signal, headers: { ...headers } };
  if (withKey) options.headers.authorization = `Bearer ${withKey}`;
  if (body !== undefined) {
    options.headers["content-type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  }
  const response = await fetch(path, options).catch(() => {
    signal?.throwIfAborted();
    throw new ApiError("The server can't be reached.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, response.status, error?.code);
}

/** The objects of a stream of server-sent events, up to its `[DONE]`. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = new ApiError("The connection to the server was lost.");
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      throw error.name === "AbortError" ? error : broken;
    });
    if (done) throw broken;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message, response.status, event.error.code);
      yield event;
    }
  }
}

/** `query` has the `filter` and `search` that pick its requests. Throws ApiError. */
export async function readStatus(query = {}, withKey = key) {
  const parameters = String(new URLSearchParams(query));
  const signal = AbortSignal.timeout(STATUS_TIMEOUT_MS);
  try {
    return await (await call(`status${parameters && "?"}${parameters}`, { signal, withKey })).json();
  } catch (error) {
    throw error instanceof ApiError ? error : new ApiError("The server didn't answer.");
  }
}

/** Asks for the status now. An answer is dropped if a later one has overtaken it. */
export async function refresh() {
  const asked = ++lastAsked;
  const answer = await readStatus().then((status) => ({ status }), (error) => ({ error }));
  if (asked <= lastShown) return;
  lastShown = asked;
  if (answer.status) statuses.publish(answer.status);
  const trouble = { 401: "locked", 429: "busy" }[answer.error?.status] ?? "offline";
  connections.publish(answer.status ? "live" : trouble);
}

export async function poll() {
  if (!document.hidden) await refresh().catch(reportError);
  setTimeout(poll, POLL_MS);
}

/** Throws ApiError, and changes nothing, unless the server takes the key. */
export async function signIn(newKey) {
  await readStatus({}, newKey);
  if (hasKey() && newKey !== key) forget();
  key = newKey;
  sessionStorage.setItem(KEY_ITEM, key);
  await refresh();
}

export function signOut() {
  forget();
  connections.publish("locked");
}

function forget() {
  key = "";
  lastShown = lastAsked;
  signOuts.publish();
  sessionStorage.clear();
}
