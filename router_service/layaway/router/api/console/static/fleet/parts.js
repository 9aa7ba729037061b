// What several views show of a worker, and of a model on a worker.

import { element, percent, pill, shortName } from "../dom.js";
import { bytes, count, joined } from "../format.js";
import { command, commandButton } from "./controls.js";

const HEALTH_TONES = { ready: "good", starting: "busy", draining: "busy", down: "bad" };
const STATE_TONES = { active: "good", warm: "busy", loading: "busy" };

/** Another server, which looks after its own memory and models. */
export const isUpstream = (worker) => worker.device === "upstream";

/**
 * The router records an error for every worker that it loses, unless the worker has said that it is shutting down.
 * One that has never answered has no error yet either, but it has no description.
 */
function stoppedCleanly({ name, health, description, last_error: error }, machines) {
  const away = machines.some((machine) => !machine.address && name.startsWith(`${machine.name}/`));
  return away && health === "down" && Boolean(description) && !error;
}

/** The router calls a worker that starts when it is needed "stopped". Here that is one that someone has stopped. */
export function healthOf(worker, { machines }) {
  const { health, drained, in_flight: inFlight } = worker;
  if (health === "stopped") return "standby";
  if (stoppedCleanly(worker, machines)) return "stopped";
  return health === "draining" && drained && !inFlight ? "drained" : health;
}

export function healthPill(worker, status) {
  const health = healthOf(worker, status);
  return pill(health, HEALTH_TONES[health]);
}

export function memoryInWords({ memory_used_bytes: used, memory_budget_bytes: budget }) {
  if (budget) return `${bytes(used)} of ${bytes(budget)}`;
  return used ? bytes(used) : "–";
}

export function memoryMeter(worker) {
  const width = percent(worker.memory_used_bytes, worker.memory_budget_bytes);
  return element("div.meter", { "aria-hidden": "true" }, element("i", { style: { width } }));
}

/** One model on one worker, under the title `name`. */
export function replicaView(name, worker, model, status) {
  const state = model.loading ? "loading" : model.state;
  const down = worker.health === "down";
  const controlled = status.caller.administrator && !isUpstream(worker) && !down;
  return element("li.replica", { "data-key": name },
    element("b", shortName(name)),
    down ? healthPill(worker, status) : pill(state, STATE_TONES[state]),
    controlled && loadButton(worker, model),
    element("p.muted", replicaFacts(model)),
    model.last_error && element("p.error", model.last_error));
}

function replicaFacts({ speed, fit, ...model }) {
  const step = speed && speed.step_seconds + speed.sequence_seconds;
  const held = model.device_bytes || model.host_bytes;
  return joined(
    step ? `${count(1 / step)} tok/s` : "speed not measured yet",
    speed?.prefill_token_seconds && `prefill ${count(1 / speed.prefill_token_seconds)} tok/s`,
    held && bytes(held),
    fit?.gpu_layers && fit.gpu_layers < fit.layers && `${fit.gpu_layers} of ${fit.layers} layers on the GPU`,
    model.state === "active" && model.kv_tokens && `KV ${Math.round((100 * model.kv_used_tokens) / model.kv_tokens)}%`,
  );
}

function loadButton({ name: worker }, { name: model, state }) {
  const subject = `${model} on ${worker}`;
  return commandButton(state === "active" ? "Unload" : "Load", subject, (name, label) => command(name, async ({ post }) => {
    await post(label === "Load" ? "Activate" : "Unload", { worker, model });
    return `${label}ed ${subject}.`;
  }));
}
