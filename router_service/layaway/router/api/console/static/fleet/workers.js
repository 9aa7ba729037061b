// Each worker, with its memory, its models and the times that it went down.

import { element, figure } from "../dom.js";
import { clock, count, joined, plural } from "../format.js";
import { requestsLink } from "../navigation.js";
import { command, commandButton, pendingCommand, whyNoControls } from "./controls.js";
import { inviteButton, machinesView } from "./machines.js";
import { healthPill, isUpstream, memoryInWords, memoryMeter, replicaView } from "./parts.js";

export function workersView(status) {
  const { workers, caller } = status;
  return [
    element("div.toolbar", { "data-key": "toolbar" },
      element("dl.inline", figure("Policy", status.policy), figure("Scorer", status.scorer)),
      caller.administrator && status.runs_models && inviteButton()),
    whyNoControls(status),
    machinesView(status),
    element("div.cards", { "data-key": "workers" },
      workers.map((worker) => workerView(worker, status)),
      !workers.length && element("p.empty", "No workers yet.")),
  ];
}

function workerView(worker, status) {
  const { name, models } = worker;
  return element("article.card", { "data-key": name, "aria-label": name },
    element("header",
      element("h3", name),
      healthPill(worker, status),
      status.caller.administrator && drainButton(worker)),
    element("p.muted", originInWords(worker)),
    element("dl.figures",
      figure("In flight", element("a", { href: requestsLink(name), title: "Show its requests" }, count(worker.in_flight))),
      figure("Restarts", count(worker.restarts)),
      !isUpstream(worker) && figure("Memory", memoryInWords(worker), memoryMeter(worker))),
    worker.last_error && element("p.error", worker.last_error),
    worker.outages.length > 0 && outagesView(worker.outages),
    element("ul", { "data-key": "models" }, models.map((model) => replicaView(model.name, worker, model, status))));
}

function originInWords(worker) {
  const { name, device, description, local, address } = worker;
  if (isUpstream(worker)) return joined("upstream", description, !local && `adapter at ${address}`);
  return joined(device !== name && device, description, !local && address !== name && address);
}

function outagesView([latest, ...earlier]) {
  const inWords = ({ unix_seconds: time, cause }) => `Went down at ${clock(time)}: ${cause}`;
  return element("div.outages.muted", { "data-key": "outages" },
    element("p", inWords(latest)),
    earlier.length > 0 && element("details",
      element("summary", `${plural(earlier.length, "time")} before that`),
      earlier.map((each) => element("p", inWords(each)))));
}

function drainButton({ name: worker, drained }) {
  return commandButton(drained ? "Resume" : "Drain", worker, (name, label) => {
    const undo = label === "Resume";
    if (undo) pendingCommand(`Drain ${worker}`)?.cancellation.abort();
    command(name, async ({ post }) => {
      const { moved_conversations: moved } = await (await post("Drain", { worker, undo })).json();
      if (undo) return `Resumed ${worker}.`;
      return `Drained ${worker}.${moved ? ` ${plural(moved, "conversation")} went to other workers.` : ""}`;
    });
  });
}
