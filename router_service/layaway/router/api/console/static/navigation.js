// Which view is shown. The address holds it, as `#workers` or `#requests/SEARCH`, so Back and reloads work.

import { onSignOut } from "./api.js";
import { byId } from "./dom.js";
import { topic } from "./topic.js";

const VIEWS = ["requests", "workers", "models", "keys"];
/** Here the chat is a view too, and the first. A wider screen has it beside the others. */
const narrow = matchMedia("(max-width: 900px)");

const searches = topic();

/** The address has come to ask for these requests. */
export const onSearch = searches.listen;

export const requestsLink = (search) => `#requests${search && "/"}${encodeURIComponent(search)}`;

export function mountNavigation() {
  addEventListener("hashchange", followAddress);
  narrow.addEventListener("change", showView);
  onSignOut(() => {
    history.replaceState(null, "", location.pathname);
    showView();
  });
  followAddress();
}

function readAddress() {
  const [view, search = ""] = location.hash.slice(1).split("/");
  try {
    return { view, search: decodeURIComponent(search) };
  } catch {
    return { view, search };
  }
}

function followAddress() {
  showView();
  const { view, search } = readAddress();
  if (view === "requests" || !view) searches.publish(search);
}

function showView() {
  const { view } = readAddress();
  const first = narrow.matches ? "chat" : "requests";
  const current = VIEWS.includes(view) ? view : first;
  document.body.dataset.view = current;
  for (const each of VIEWS) byId(`${each}-view`).hidden = each !== current;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${current}` ? "page" : null;
}
