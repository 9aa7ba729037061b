// Puts the page together.

import { onSignOut, onStatus, poll } from "./api.js";
import { mountChat } from "./chat/chat.js";
import { mountConnection } from "./connection.js";
import { byId, update } from "./dom.js";
import { noticesView, onControlsChange } from "./fleet/controls.js";
import { keysView } from "./fleet/keys.js";
import { modelsView } from "./fleet/models.js";
import { rosterView, summaryView } from "./fleet/summary.js";
import { workersView } from "./fleet/workers.js";
import { mountNavigation } from "./navigation.js";
import { mountRequests } from "./requests/list.js";

/** Each is a function of the status, and fills the element with its id. */
const VIEWS = {
  summary: summaryView,
  roster: rosterView,
  "workers-view": workersView,
  "models-view": modelsView,
  "keys-view": keysView,
  notices: noticesView,
};

let latest = null;

function show(status) {
  latest = status;
  for (const [id, view] of Object.entries(VIEWS)) update(byId(id), status && view(status));
}

mountConnection();
mountNavigation();
mountRequests(byId("requests-view"));
mountChat(byId("chat"));
onStatus(show);
onSignOut(() => show(null));
onControlsChange(() => show(latest));
poll();
