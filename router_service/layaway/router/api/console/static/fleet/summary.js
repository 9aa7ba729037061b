// The fleet at a glance: its workers, its load, and for an operator its recent traffic.

import { element, percent, shortName } from "../dom.js";
import { bytes, count, joined, plural, seconds } from "../format.js";
import { healthOf, healthPill, isUpstream, memoryInWords, memoryMeter } from "./parts.js";

const AVAILABLE = ["ready", "standby", "starting"];
/** The present rate is taken over this many intervals, of which the last is under way. */
const RATE_INTERVALS = 3;

const sum = (values) => values.reduce((total, value) => total + value, 0);

export function summaryView(status) {
  const { traffic } = status;
  return [workersTile(status), loadTile(status), traffic && [throughputTile(traffic), latencyTile(traffic)]];
}

function tile(title, value, unit, ...details) {
  return element("div.tile.card", { role: "group", "aria-label": title },
    element("h2", title),
    element("p.value", element("b", value), " ", unit),
    details);
}

const detail = (...words) => element("p.muted", words);

function workersTile(status) {
  const { workers } = status;
  const having = (...healths) => workers.filter((worker) => healths.includes(healthOf(worker, status))).length;
  const troubles = ["down", "stopped", "draining", "drained"].map((health) => having(health) && `${having(health)} ${health}`);
  const restarts = sum(workers.map((worker) => worker.restarts));
  const events = joined(...troubles, restarts && plural(restarts, "restart"));
  return tile("Workers", `${having(...AVAILABLE)}/${workers.length}`, "available",
    detail(element(having("down") ? "span.error" : "span", events || "no restarts")),
    detail(`${bytes(sum(workers.map((worker) => worker.memory_used_bytes)))} in use`));
}

function loadTile({ in_flight: inFlight, waiting, traffic }) {
  return tile("Load", count(inFlight), "in flight",
    detail(`${count(waiting)} waiting`),
    traffic && detail(endedInWords(traffic), " in 5 min"));
}

function endedInWords({ requests, failures }) {
  return failures ? element("span.error", `${count(failures)} of ${count(requests)} failed`) : `${count(requests)} ended`;
}

function throughputTile({ generated_tokens: tokens, interval_seconds: interval, last_interval_seconds: last }) {
  const rate = sum(tokens.slice(-RATE_INTERVALS)) / ((RATE_INTERVALS - 1) * interval + last);
  const peak = Math.max(rate, ...tokens.map((each) => each / interval));
  return tile("Throughput", count(rate), "tokens/s", detail(`peak ${count(peak)} in 5 min`), chart(tokens, "decode"));
}

function latencyTile({ first_token_median_seconds: median, first_token_p95_seconds: p95, first_token_seconds: medians }) {
  return tile("First token", median ? seconds(median) : "–", median ? "median" : "",
    detail(median ? `p95 ${seconds(p95)} in 5 min` : "none in 5 min"),
    chart(medians, "prefill"));
}

function chart(values, colour) {
  const most = Math.max(...values);
  const bar = (value) => element(value ? `i.${colour}` : "i", { style: { height: percent(value, most) } });
  return element("div.chart", { "aria-hidden": "true" }, values.map(bar));
}

/** Small enough that a dozen workers leave room for the requests. */
export function rosterView(status) {
  return status.workers.map((worker) => element("a.card", { href: "#workers", "data-key": worker.name },
    element("div.row", shortName(worker.name), healthPill(worker, status)),
    element("div.row.muted",
      element("span.load", `${worker.in_flight} in flight`),
      element("span.clipped", isUpstream(worker) ? worker.description : memoryInWords(worker))),
    !isUpstream(worker) && memoryMeter(worker)));
}
