// One request: a line with its timeline, which opens to show every stage and placement.

import { copyButton, element, figure, percent, pill, shortName } from "../dom.js";
import { clock, count, joined, plural, seconds } from "../format.js";
import { duration, firstTokenSeconds, hasFailed, interruptionsOf, workersOf } from "./journey.js";
import { placementView } from "./placement.js";

const UNSAID = "Only its caller was told more, since the message might quote the request.";

export const STAGES = ["queued", "loading", "transfer", "prefill", "decode", "paused", "move", "failover"];

export const swatch = (colour) => element(`i.swatch.${colour}`);

/** `decisions` are given if it is open. */
export function entryView(timeline, decisions, onToggle) {
  return element("li.request", { "data-key": timeline.id },
    element("button.line", { type: "button", "aria-expanded": String(Boolean(decisions)), onclick: onToggle }, lineView(timeline)),
    decisions && detailsView(timeline, decisions));
}

function lineView(timeline) {
  const { spans, completion_tokens: tokens } = timeline;
  const [first, ...later] = workersOf(timeline);
  const kinds = new Set(interruptionsOf(timeline).map(({ kind }) => kind).filter(Boolean));
  const whole = duration(timeline);
  const stretch = ({ stage, seconds: length }) => element(`i.${stage}`, { style: { width: percent(length, whole) } });
  return [
    element("span.what", element("b", shortName(timeline.model || "Any model")), element("span.key.muted.clipped", timeline.key)),
    element("span.where",
      first && shortName(first),
      later.length > 0 && [element("span.arrow", later.length > 1 ? "→ … →" : "→"), shortName(later.at(-1))],
      [...kinds].map((kind) => pill(kind, kind === "failover" ? "bad" : "accent"))),
    element("span.outcome", outcomePill(timeline)),
    element("span.when.muted", element("time", clock(timeline.unix_seconds)), element("code.clipped", timeline.request_id)),
    element("span.bar", { title: spans.map((span) => `${span.stage} ${seconds(span.seconds)}`).join(", ") }, spans.map(stretch)),
    element("span.took.muted", tokens > 0 && `${plural(tokens, "token")} in `, seconds(whole)),
  ];
}

function outcomePill(timeline) {
  const { outcome, spans, stale } = timeline;
  if (outcome) return pill(outcome.replaceAll("_", " "), hasFailed(timeline) ? "bad" : outcome === "ok" ? "good" : "");
  if (stale) return pill("was running");
  const { stage } = spans.at(-1);
  return pill(["queued", "loading", "paused"].includes(stage) ? stage : "running", "busy");
}

function detailsView(timeline, decisions) {
  const { request_id: id, prompt_tokens: prompt, reused_tokens: reused } = timeline;
  const firstToken = firstTokenSeconds(timeline);
  return element("div.details",
    element("ul.events",
      interruptionsOf(timeline).map(({ words }) => element("li", words)),
      hasFailed(timeline) && element("li.failure", timeline.error || `It failed as ${timeline.outcome.toUpperCase()}. ${UNSAID}`)),
    element("dl.inline",
      figure("Request id", element("code", id), copyButton(() => id)),
      timeline.model && figure("Model", timeline.model),
      timeline.key && figure("Key", timeline.key),
      firstToken !== undefined && figure("First token", seconds(firstToken)),
      prompt > 0 && figure("Prompt", joined(plural(prompt, "token"), reused && `${count(reused)} reused`))),
    element("ol.stages", { "aria-label": "Stages" }, timeline.spans.map((span) => stageView(span, duration(timeline)))),
    decisions.toReversed().map(placementView));
}

function stageView({ stage, worker, start_seconds: start, seconds: length }, whole) {
  const style = { "margin-left": `min(${percent(start, whole)}, 100% - 4px)`, width: percent(length, whole) };
  return element("li.measured",
    element("span.label", element("b", stage), " ", worker && shortName(worker)),
    element("span.bar", element(`i.${stage}`, { style })),
    element("span.time", seconds(length)));
}
