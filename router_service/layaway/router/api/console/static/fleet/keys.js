// What each key has used. An operator is sent every key, and anyone else their own.

import { element } from "../dom.js";
import { count, joined, plural } from "../format.js";
import { requestsLink } from "../navigation.js";

const COLUMNS = Object.entries({
  running: "Running",
  waiting: "Waiting",
  requests: "Ended",
  refused: "Refused",
  pauses: "Pauses",
  prompt_tokens: "Prompt tokens",
  reused_tokens: "Reused tokens",
  completion_tokens: "Reply tokens",
});

export function keysView({ keys }) {
  return [
    element("p.toolbar.muted", "Requests and tokens through this router, since it started."),
    element("table.keys.card",
      element("thead", element("tr",
        element("th", { scope: "col" }, "Key"),
        COLUMNS.map(([, title]) => element("th", { scope: "col" }, title)))),
      element("tbody", keys.map(keyView))),
  ];
}

function keyView(key) {
  const terms = joined(
    key.weight !== 1 && `weight ${key.weight}`,
    key.background && "background",
    key.max_slots && `at most ${plural(key.max_slots, "slot")}`,
    key.tokens_per_minute && `${count(key.tokens_per_minute)} tokens a minute`,
  );
  return element("tr", { "data-key": key.name },
    element("th", { scope: "row" },
      element("a", { href: requestsLink(key.name), title: "Show its requests" }, key.name || "Everyone"),
      element("p.muted", key.name ? terms : "This server has no keys.")),
    COLUMNS.map(([field, title]) => element("td", { "data-title": title, title: key[field] }, count(key[field]))));
}
