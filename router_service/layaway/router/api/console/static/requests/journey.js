// Reads a request's timeline: where it ran, and what happened on the way.

import { seconds } from "../format.js";

const STAGES_ON_A_WORKER = ["loading", "transfer", "prefill", "decode"];

export const isOnAWorker = ({ stage }) => STAGES_ON_A_WORKER.includes(stage);

export const hasFailed = ({ outcome }) => !["", "ok", "cancelled"].includes(outcome);

export const duration = ({ spans }) => spans.at(-1).start_seconds + spans.at(-1).seconds;

/** Undefined until there has been a token. */
export const firstTokenSeconds = ({ spans }) => spans.find(({ stage }) => stage === "decode")?.start_seconds;

/** The workers that it has been on, in order. */
export function workersOf({ spans }) {
  const names = spans.filter(isOnAWorker).map(({ worker }) => worker);
  return names.filter((name, index) => name !== names[index - 1]);
}

/** Each pause, move and failover as `{kind, words}`. A move that was given up has no kind. */
export function interruptionsOf({ spans, outcome }) {
  return spans.flatMap((span, index) => {
    const around = {
      from: spans.slice(0, index).findLast(isOnAWorker)?.worker,
      to: spans.slice(index + 1).find(isOnAWorker)?.worker,
      ended: outcome !== "",
    };
    return INTERRUPTIONS[span.stage]?.(span, around) ?? [];
  });
}

const INTERRUPTIONS = {
  failover({ worker: lost }, { to, ended }) {
    const kind = "failover";
    if (!to) return { kind, words: `${lost} was lost${ended ? ", and no worker took over" : ". It waits for a worker"}.` };
    if (to === lost) return { kind, words: `${lost} was lost. The request went on when it came back.` };
    return { kind, words: `Moved from ${lost} to ${to}, because ${lost} was lost.` };
  },
  move({ worker: target }, { from, to, ended }) {
    if (to === target) return { kind: "move", words: `Moved from ${from} to ${target}, to finish sooner.` };
    if (to || ended) return { kind: "", words: `A move to ${target} was given up.` };
    return { kind: "move", words: `Moving from ${from} to ${target}, to finish sooner.` };
  },
  paused({ worker, seconds: length }, { to }) {
    const elsewhere = to && to !== worker ? ` It went on at ${to}.` : "";
    return { kind: "pause", words: `Paused on ${worker} for ${seconds(length)}, while others ran.${elsewhere}` };
  },
};
