// Says whether the server answers, and signs people in and out.

import { hasKey, onConnection, onSignOut, onStatus, signIn, signOut } from "./api.js";
import { byId, update } from "./dom.js";
import { clock } from "./format.js";

const TONES = { live: "good", busy: "busy", offline: "bad", locked: "" };
const OUTAGES = {
  busy: "The server is too busy to send its status.",
  offline: "The server can't be reached.",
};

let answeredAt = 0;

export function mountConnection() {
  byId("unlock").addEventListener("submit", submitKey);
  byId("sign-out").addEventListener("click", signOut);
  onStatus(({ caller }) => {
    answeredAt = Date.now() / 1000;
    update(byId("caller"), caller.key);
  });
  onSignOut(() => update(byId("caller")));
  onConnection(show);
}

function show(state) {
  const form = byId("unlock");
  const justLocked = state === "locked" && form.hidden;
  // Whoever has to sign in keeps the form through an outage.
  if (state === "locked" || state === "live") form.hidden = state === "live";
  if (justLocked) {
    update(byId("key-error"), hasKey() && "The server no longer takes your key.");
    byId("key").focus();
  }
  byId("connection").className = `pill ${TONES[state]}`;
  update(byId("connection"), state);
  const age = answeredAt ? ` This is how things stood at ${clock(answeredAt)}.` : "";
  update(byId("outage"), OUTAGES[state] && OUTAGES[state] + age);
  byId("sign-out").hidden = !hasKey();
}

async function submitKey(event) {
  event.preventDefault();
  update(byId("key-error"));
  try {
    await signIn(byId("key").value.trim());
    byId("key").value = "";
  } catch ({ status, message }) {
    update(byId("key-error"), status === 401 ? "The server doesn't take this key." : message);
    byId("key").select();
  }
}
