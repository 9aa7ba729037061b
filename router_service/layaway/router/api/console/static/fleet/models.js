// Each model, with the workers that offer it, and the form that adds one.

import { events } from "../api.js";
import { element, percent } from "../dom.js";
import { bytes, count, joined } from "../format.js";
import { command, commandButton, pendingCommand, showDialog, whyNoControls } from "./controls.js";
import { replicaView } from "./parts.js";

const ADD = "Add a model";
const USES = { streaming: "chat", vision: "pictures", embeddings: "embeddings", reranking: "reranking" };

export function modelsView(status) {
  const replicas = status.workers.flatMap((worker) => worker.models.map((model) => ({ worker, model })));
  const names = [...new Set([...status.own_models, ...replicas.map(({ model }) => model.name)])];
  return [
    status.caller.administrator && status.runs_models && addForm(),
    whyNoControls(status),
    element("div.cards", { "data-key": "models" },
      names.map((name) => modelView(name, replicas.filter(({ model }) => model.name === name), status)),
      !names.length && element("p.empty", "No models yet.")),
  ];
}

function modelView(name, replicas, status) {
  return element("article.card", { "data-key": name, "aria-label": name },
    element("header",
      element("h3", name),
      status.caller.administrator && status.own_models.includes(name) && removeButton(name)),
    element("p.muted", replicas.length ? modelFacts(replicas.map(({ model }) => model)) : "No worker offers it."),
    element("ul", replicas.map(({ worker, model }) => replicaView(worker.name, worker, model, status))));
}

/** A worker knows these only once it has read the model's file. */
function modelFacts(models) {
  const all = (read) => [...new Set(models.flatMap(read).filter(Boolean))];
  const context = Math.max(...models.map((model) => model.context));
  const aliases = all((model) => model.aliases);
  return joined(
    ...all((model) => model.architecture),
    ...all((model) => model.quantization),
    context && `context ${count(context)}`,
    all((model) => model.capabilities.map((each) => USES[each])).join(", "),
    aliases.length && `also named ${aliases.join(", ")}`,
  );
}

function removeButton(model) {
  return commandButton("Remove", model, async (name) => {
    const warning = element("p", "Its running replies finish, and its files stay on disk.");
    if (!(await showDialog(`Remove ${model}?`, warning, "Remove"))) return;
    await command(name, async ({ post }) => {
      const { configured } = await (await post("RemoveModel", { model })).json();
      return `Removed ${model}.${configured ? " The configuration names it, so it comes back at the next start." : ""}`;
    });
  });
}

function addForm() {
  const adding = pendingCommand(ADD);
  const field = (label, attributes) => element("label",
    element("span.muted", label),
    element("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", readonly: Boolean(adding), ...attributes }));
  return element("form.add.card", { "data-key": "add", "aria-label": ADD, onsubmit: add },
    field("Hub id, or the absolute path of a GGUF on the server", { name: "source", placeholder: "owner/repo:Q4_K_M", required: true }),
    field("Name (optional)", { name: "alias" }),
    element("button", { "aria-disabled": String(Boolean(adding)) }, "Add model"),
    adding && progressView(adding.progress));
}

function add(event) {
  event.preventDefault();
  const form = event.currentTarget;
  const body = { source: form.elements.source.value.trim(), name: form.elements.alias.value.trim() };
  command(ADD, async ({ post, report }) => {
    let last;
    for await (last of events(await post("AddModel", body))) report(last);
    form.reset();
    return `Added ${last.model}.`;
  });
}

function progressView({ step = "Starting", completed_bytes: done = 0, total_bytes: total = 0 } = {}) {
  const cancel = () => pendingCommand(ADD).cancellation.abort();
  return element("div.fetching",
    element("p.muted", joined(step, total && `${bytes(done)} of ${bytes(total)}`)),
    element("button.quiet.small", { type: "button", onclick: cancel }, "Cancel"),
    element("div.meter", element("i", { style: { width: percent(done, total) } })));
}
