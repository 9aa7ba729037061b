// One routing decision: why the worker was chosen, and what was predicted for each candidate.

import { element, percent, pill } from "../dom.js";
import { seconds } from "../format.js";

/** The parts of a prediction, each with the stage whose colour it has. */
const PARTS = Object.entries({ start: "loading", wait: "queued", prefill: "prefill", decode: "decode", delay: "paused" });

export function placementView({ route }) {
  const longest = Math.max(...route.candidates.map((each) => each.finish_seconds + each.delay_seconds));
  return element("div.placement",
    element("p", element("b", `Placed on ${route.worker}`), ": ", route.reason, " ", route.request_class && pill(route.request_class, "accent")),
    element("p.muted", "Predicted time to finish"),
    element("ol", route.candidates.map((each) => candidateView(each, each.worker === route.worker, longest))));
}

function candidateView(candidate, chosen, longest) {
  const name = element("span.label", candidate.worker);
  if (candidate.excluded) return element("li.measured.candidate", name, element("span.excluded", candidate.excluded));
  const length = (part) => candidate[`${part}_seconds`];
  const parts = PARTS.filter(([part]) => length(part) > 0).map(([part, colour]) => element(`i.${colour}`, {
    title: `${part === "delay" ? "delay to others" : part}: ${seconds(length(part))}`,
    style: { width: percent(length(part), longest) },
  }));
  const title = candidate.measured ? "Predicted" : "A guess: its speed isn't measured yet";
  return element(chosen ? "li.measured.candidate.chosen" : "li.measured.candidate",
    name,
    element("span.bar", parts),
    element("span.time", { title }, !candidate.measured && "~", seconds(candidate.finish_seconds)));
}
