// Fills in a reply from its stream, and from the status while it waits.

import { ApiError, call, events } from "../api.js";
import { bytes } from "../format.js";
import { isOnAWorker } from "../requests/journey.js";
import { isUp, replicas } from "./models.js";

/** The router's limit. Past it, a browser may see only a closed connection and not the reason. */
const MAX_BODY_BYTES = 16 * 2 ** 20;

/** Calls `onChange` after each chunk, and returns the finish reason. Throws as `call` does. */
export async function streamReply(reply, body, signal, onChange) {
  if (new Blob([JSON.stringify(body)]).size > MAX_BODY_BYTES) {
    throw new ApiError(`A request may have ${bytes(MAX_BODY_BYTES)}, with its pictures.`, 413, "too_large");
  }
  const response = await call("v1/chat/completions", { body, signal, headers: { "x-request-id": reply.id } });
  const worker = response.headers.get("x-layaway-worker");
  if (worker && !reply.attempts.length) reply.attempts = [{ worker: decodeURIComponent(worker), outcome: "" }];
  let reason = "stop";
  let thinkingSince;
  for await (const { model, choices: [choice], route, timings } of events(response)) {
    // Chunks that had already arrived must not be added to a reply that was stopped.
    signal.throwIfAborted();
    const { content = "", reasoning_content: reasoning = "" } = choice.delta;
    Object.assign(reply, { model, wait: null, text: reply.text + content, reasoning: reply.reasoning + reasoning });
    if (reasoning) {
      thinkingSince ??= performance.now();
      reply.thoughtSeconds = (performance.now() - thinkingSince) / 1000;
    }
    if (timings) Object.assign(reply, { timings, attempts: timings.attempts, why: route.reason });
    if (choice.finish_reason === "length") reason = "length";
    onChange();
  }
  return reason;
}

/** A stream is silent about waits and moves until its end, so these come from the request's timeline. */
export function followTimeline(reply, status, device) {
  const timeline = status.timelines.find(({ request_id: id }) => id === reply.id);
  if (!timeline || reply.timings) return;
  reply.model = timeline.model || reply.model;
  reply.attempts = attemptsIn(timeline.spans);
  const span = timeline.spans.at(-1);
  const words = waitInWords(span, reply.model || "the model", status, { model: reply.model, device });
  reply.wait = words ? { words, seconds: span.seconds } : null;
}

/** The context of the model that wrote the reply, or 0 if that isn't known. */
export function contextOf(reply, status) {
  const [replica] = replicas(status, { model: reply.model, device: reply.attempts.at(-1)?.worker });
  return replica?.model.context ?? 0;
}

/** In the shape of `timings.attempts`. */
function attemptsIn(spans) {
  const attempts = [];
  for (const { stage, worker } of spans) {
    const running = attempts.at(-1)?.outcome === "" ? attempts.at(-1) : null;
    if (running && stage === "failover") running.outcome = "unavailable";
    else if (running && ["paused", "queued"].includes(stage)) running.outcome = stage;
    else if (isOnAWorker({ stage }) && running?.worker !== worker) {
      if (running) running.outcome = "moved";
      attempts.push({ worker, outcome: "" });
    }
  }
  return attempts;
}

function waitInWords({ stage, worker }, model, status, choice) {
  const running = status.workers.some(({ name, health }) => name === worker && health === "ready");
  return {
    queued: replicas(status, choice).some(isUp) ? "Queued for a free slot" : "Waiting for a worker to come up",
    loading: running ? `Loading ${model} on ${worker}` : `Starting ${worker}`,
    transfer: `Copying the conversation to ${worker}`,
    prefill: `Reading the conversation on ${worker}`,
    paused: "Paused while other requests run",
    move: `Moving to ${worker}`,
    failover: `${worker} was lost. Waiting for a worker`,
  }[stage];
}
