// The list of requests, with its filter and search. It holds still while someone reads it.

import { onSignOut, onStatus, readStatus } from "../api.js";
import { element, update } from "../dom.js";
import { plural } from "../format.js";
import { onSearch, requestsLink } from "../navigation.js";
import { entryView, STAGES, swatch } from "./entry.js";

/** The router's limit. */
const MAX_SEARCH_CHARACTERS = 256;
const FILTERS = Object.entries({
  "": "Latest",
  running: "Running",
  failed: "Failed",
  interrupted: "Interrupted",
  slow_start: "Slow to start",
  longest: "Longest",
});

export function mountRequests(pane) {
  new RequestList(pane);
}

class RequestList {
  #status = null;
  /** What the router last found. Null from a change of the query until its answer. */
  #found = null;
  /** What is on screen, which lags while it is being read. */
  #shown = [];
  /** The open entry, as `{id, decisions}`. */
  #open = null;
  /** A link has asked for these requests, so a single match is opened. */
  #linked = false;
  /** The latest lookup that is under way. The answers to earlier ones are dropped. */
  #lookup = null;
  #trouble = "";
  /** Unlike `:hover`, it is false for a pointer that merely rests where the list has appeared. */
  #pointedAt = false;

  #form = queryForm();
  #note = element("div.news");
  #list = element("ol.entries");

  constructor(pane) {
    const legend = element("ul.legend", { "aria-hidden": "true" }, STAGES.map((stage) => element("li", swatch(stage), stage)));
    pane.append(this.#form, this.#note, this.#list, legend);
    this.#form.addEventListener("input", () => {
      history.replaceState(null, "", requestsLink(this.#query.search));
      this.#startAnew();
    });
    this.#list.addEventListener("pointermove", () => (this.#pointedAt = true));
    this.#list.addEventListener("pointerleave", () => (this.#pointedAt = false));
    onSearch((search) => this.#search(search));
    onStatus((status) => {
      this.#status = status;
      if (!this.#lookup) this.#look();
    });
    onSignOut(() => {
      this.#status = this.#lookup = null;
      this.#shown = [];
      this.#search("");
      this.#draw();
    });
  }

  get #query() {
    const { filter, search } = this.#form.elements;
    return { filter: filter.value, search: search.value.trim() };
  }

  get #isBeingRead() {
    const list = this.#list;
    return this.#shown.length > 0 && (this.#open || this.#pointedAt || list.scrollTop > 0 || list.querySelector(":focus-visible"));
  }

  #search(search) {
    this.#form.reset();
    this.#form.elements.search.value = search.slice(0, MAX_SEARCH_CHARACTERS);
    this.#startAnew(search !== "");
  }

  #startAnew(linked = false) {
    this.#found = this.#open = null;
    this.#linked = linked;
    this.#list.scrollTop = 0;
    this.#look();
  }

  #toggle(id) {
    const decisions = this.#status.decisions.filter((each) => each.timeline_id === id);
    this.#open = this.#open?.id === id ? null : { id, decisions };
    this.#draw();
    this.#look();
  }

  #showNew() {
    this.#shown = this.#found;
    this.#open = null;
    this.#draw();
    this.#list.scrollTop = 0;
    this.#list.querySelector("button")?.focus();
  }

  /** The open entry is asked for by its id, since it may no longer be among those found. */
  async #look() {
    if (!this.#status) return;
    const query = this.#query;
    const lookup = Promise.all([
      query.filter || query.search ? readStatus(query) : this.#status,
      this.#open && readStatus({ search: this.#open.id }),
    ]);
    this.#lookup = lookup;
    const outcome = await lookup.then((answers) => ({ answers }), ({ message }) => ({ message }));
    if (lookup !== this.#lookup) return;
    this.#lookup = null;
    this.#trouble = outcome.message ?? "";
    if (outcome.answers) this.#take(...outcome.answers);
    this.#draw();
  }

  #take({ timelines, decisions }, opened) {
    const latest = [...this.#status.timelines, ...timelines, ...(opened?.timelines ?? [])];
    const byId = new Map(latest.map((timeline) => [timeline.id, timeline]));
    const order = this.#found && this.#isBeingRead ? this.#shown : timelines;
    this.#shown = order.map((timeline) => byId.get(timeline.id) ?? { ...timeline, stale: true });
    this.#found = timelines;
    if (opened?.decisions.length && this.#open) this.#open.decisions = opened.decisions;
    if (this.#linked && timelines.length === 1) this.#open = { id: timelines[0].id, decisions };
    this.#linked = false;
  }

  #draw() {
    const entries = this.#shown.map((timeline) => {
      const { id } = timeline;
      return entryView(timeline, this.#open?.id === id && this.#open.decisions, () => this.#toggle(id));
    });
    const { filter, search } = this.#query;
    const nothing = filter || search ? "No recent request matches." : "Each request will appear here, with its timeline.";
    update(this.#list, entries, this.#found && !entries.length && element("li.empty", nothing));

    const shown = new Set(this.#shown.map(({ id }) => id));
    const unseen = (this.#found ?? []).filter(({ id }) => !shown.has(id)).length;
    const label = `Show ${unseen === this.#found?.length ? "new requests" : plural(unseen, "new request")}`;
    update(this.#note, this.#trouble
      ? element("p.error.card", `This list is out of date. ${this.#trouble}`)
      : unseen > 0 && element("button.small", { type: "button", onclick: () => this.#showNew() }, label));
  }
}

function queryForm() {
  const choice = ([value, label]) => element("label", element("input.unseen", { type: "radio", name: "filter", value, checked: !value }), label);
  return element("form.query", { role: "search", onsubmit: (event) => event.preventDefault() },
    element("div.filters", { role: "radiogroup", "aria-label": "Which requests" }, FILTERS.map(choice)),
    element("input", {
      type: "search",
      name: "search",
      maxlength: MAX_SEARCH_CHARACTERS,
      autocomplete: "off",
      placeholder: "Id, model, key or worker",
      "aria-label": "Search the requests",
    }));
}
