// What several views show of a worker, and of a model on a worker.

import { element, percent, pill, shortName } from "../dom.js";
import { bytes, count, joined } from "../format.js";
import { command, commandButton } from "./controls.js";

const HEALTH_TONES = { ready: "good", starting: "busy", draining: "busy", down: "bad" };
const STATE_TONES = { active: "good", warm: "busy", loading: "busy" };

/** Another server, which looks after its own memory and models. */
export const isUpstream = (worker) => worker.device === "upstream";

/** A worker that starts when it is needed isn't at fault, as "stopped" would suggest. */
export function healthOf({ health, drained, in_flight: inFlight }) {
  if (health === "stopped") return "standby";
  return health === "draining" && drained && !inFlight ? "drained" : health;
}

export const healthPill = (worker) => pill(healthOf(worker), HEALTH_TONES[healthOf(worker)]);

export function memoryInWords({ memory_used_bytes: used, memory_budget_bytes: budget }) {
  if (budget) return `${bytes(used)} of ${bytes(budget)}`;
  return used ? bytes(used) : "–";
}

export function memoryMeter(worker) {
  const width = percent(worker.memory_used_bytes, worker.memory_budget_bytes);
  return element("div.meter", { "aria-hidden": "true" }, element("i", { style: { width } }));
}

/** One model on one worker, under the title `name`. */
export function replicaView(name, worker, model, { caller }) {
  const state = model.loading ? "loading" : model.state;
  const controlled = caller.administrator && !isUpstream(worker) && worker.health !== "down";
  return element("li.replica", { "data-key": name },
    element("b", shortName(name)),
    pill(state, STATE_TONES[state]),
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
