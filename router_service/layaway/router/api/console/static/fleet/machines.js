// The machines that have joined, and inviting another.

import { copyButton, element, pill } from "../dom.js";
import { clock } from "../format.js";
import { command, commandButton, showDialog } from "./controls.js";

const LOOPBACK = "The server listens on loopback, so this token works on its own machine only. Start it with --host 0.0.0.0 and keys.";

export function inviteButton() {
  return element("button.small", { type: "button", onclick: () => command("Invite", invite) }, "Invite a machine");
}

async function invite({ post }) {
  const { token, expires_unix_seconds: expiry, loopback } = await (await post("Invite", {})).json();
  const line = `layaway join ${token}`;
  showDialog("Invite a machine", [
    element("p", `Run this on the other machine. It works once, until ${clock(expiry)}.`),
    element("div.command", element("code", line), copyButton(() => line)),
    loopback && element("p.error", LOOPBACK),
  ]);
}

export function machinesView({ machines, caller }) {
  if (!machines.length) return null;
  return element("ul.machines", { "data-key": "machines", "aria-label": "Machines that have joined" },
    machines.map(({ name, address }) => element("li.card", { "data-key": name },
      element("b", name),
      element("span.muted", address),
      address ? pill("connected", "good") : pill("away"),
      caller.administrator && revokeButton(name))));
}

function revokeButton(machine) {
  return commandButton("Revoke", machine, async (name) => {
    const warning = element("p", "Its replies go on elsewhere. It needs a new invitation to join again.");
    if (!(await showDialog(`Revoke ${machine}?`, warning, "Revoke"))) return;
    await command(name, async ({ post }) => {
      await post("Revoke", { machine });
      return `Revoked ${machine}.`;
    });
  });
}
