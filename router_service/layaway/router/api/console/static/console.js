import { hasKey, onConnection, onStatus, poll, signIn, signOut } from "./api.js";
import { mountChat } from "./chat/chat.js";
import { element, update } from "./dom.js";
import { bytes, joined, seconds } from "./format.js";

const HISTORY_LENGTH = 40;
const PHASES = ["start", "wait", "prefill", "decode", "delay"];
const TONES = {
  ready: "good", active: "good", ok: "good", live: "good",
  starting: "busy", draining: "busy", warm: "busy", loading: "busy", moved: "busy", running: "busy",
  stopped: "", cold: "", cancelled: "",
};

const byId = (id) => document.getElementById(id);
const loadHistory = new Map();
const pill = (text, tone = TONES[text] ?? "bad") => element(`span.pill.${tone}`, text);
const figure = (name, value) => element("div", element("dt", name), element("dd", value));

// Devices

function modelView(model) {
  const { speed } = model;
  const step = speed && speed.step_seconds + speed.sequence_seconds;
  const facts = joined(
    model.quantization,
    step ? `${Math.round(1 / step)} tok/s` : "speed not measured yet",
    speed?.prefill_token_seconds && `prefill ${Math.round(1 / speed.prefill_token_seconds)} tok/s`,
    model.kv_tokens && `KV ${Math.round((100 * model.kv_used_tokens) / model.kv_tokens)}%`,
  );
  return element("div.model",
    element("div.row", element("b", model.name), pill(model.loading ? "loading" : model.state)),
    element("p.muted", facts),
    model.last_error && element("p.error", model.last_error));
}

function historyView(worker) {
  const history = loadHistory.get(worker.name);
  const most = Math.max(2, ...history);
  const view = element("div.history", ...history.map((load) => {
    const bar = element(load ? "i.used" : "i");
    bar.style.height = `${(100 * load) / most}%`;
    return bar;
  }));
  view.title = "Requests in flight, lately";
  return view;
}

function workerView(worker) {
  return element("article.worker.card",
    element("div.row", element("h3", worker.name), pill(worker.health)),
    element("p.muted.clipped", joined(worker.description || worker.device, !worker.local && worker.address)),
    element("dl",
      figure("In flight", worker.in_flight),
      figure("Memory", worker.memory_used_bytes ? bytes(worker.memory_used_bytes) : "–"),
      historyView(worker)),
    worker.last_error && element("p.error", worker.last_error),
    ...worker.models.map(modelView));
}

// Decisions

function candidateView(candidate, chosen, longest) {
  const name = element("span.clipped", candidate.worker);
  name.title = candidate.worker;
  if (candidate.excluded) {
    const why = element("span.clipped", candidate.excluded);
    why.title = candidate.excluded;
    return element("div.candidate", name, why);
  }
  const bar = element("div.bar", ...PHASES.map((phase) => {
    const part = element(`i.${phase}`);
    part.style.width = `${(100 * candidate[`${phase}_seconds`]) / longest}%`;
    part.title = `${phase}: ${seconds(candidate[`${phase}_seconds`])}`;
    return part;
  }));
  const time = element("span.time", (candidate.measured ? "" : "~") + seconds(candidate.finish_seconds));
  time.title = candidate.measured ? "Predicted" : "A guess: its speed isn't measured yet";
  return element(chosen ? "div.candidate.chosen" : "div.candidate", name, bar, time);
}

function decisionView({ route, outcome, ...decision }) {
  const candidates = route.candidates.slice(0, 4);
  const longest = Math.max(0.001, ...candidates.map((each) => each.finish_seconds + each.delay_seconds));
  const time = new Date(decision.unix_seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
  return element("li.decision",
    element("div",
      element("div.row",
        element("time.muted", time),
        element("b", route.worker),
        route.request_class && pill(route.request_class, "accent"),
        outcome === "ok"
          ? element("span.muted", `${decision.completion_tokens} tokens in ${seconds(decision.total_seconds)}`)
          : pill(outcome || "running")),
      element("p.muted", route.reason)),
    element("div", ...candidates.map((each) => candidateView(each, each.worker === route.worker, longest))));
}

function showStatus(status) {
  for (const { name, in_flight: load } of status.workers) {
    const history = loadHistory.get(name) ?? Array(HISTORY_LENGTH).fill(0);
    loadHistory.set(name, [...history.slice(1), load]);
  }
  update(byId("summary"), [
    figure("Policy", status.policy),
    figure("Scorer", status.scorer),
    figure("In flight", status.in_flight),
    figure("Waiting", status.waiting),
  ]);
  update(byId("workers"), status.workers.map(workerView));
  update(byId("decisions"), status.decisions.map(decisionView));
}

function showConnection(state) {
  byId("connection").className = pill(state).className;
  byId("connection").textContent = state;
  byId("unlock").hidden = state !== "locked";
  byId("sign-out").hidden = !hasKey();
  document.querySelector("main").classList.toggle("stale", state !== "live");
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byId("key").value.trim()).catch((error) => (byId("key-error").textContent = error.message));
});
byId("sign-out").addEventListener("click", signOut);

mountChat(byId("chat"));
onStatus(showStatus);
onConnection(showConnection);
poll();
