// What the router's status says about the models that one can chat with.
// A model's capabilities are empty until a worker has read its file, and until then it may do anything.

const mayHave = (model, capability) => !model.capabilities.length || model.capabilities.includes(capability);

/** Each `{worker, model}` that can chat, and that fits the choice. An empty choice fits all. */
export function replicas(status, { model: name = "", device = "" } = {}) {
  return (status?.workers ?? [])
    .flatMap((worker) => worker.models.map((model) => ({ worker, model })))
    .filter(({ model }) => mayHave(model, "streaming") && (!name || model.name === name))
    .filter(({ worker }) => !device || worker.name === device);
}

export const isUp = ({ worker }) => !["down", "draining"].includes(worker.health);

/** Why the choice can't take pictures. Empty if it can, or if that isn't known yet. */
export function whyNoPictures(status, choice) {
  const chosen = replicas(status, choice);
  if (!chosen.length || chosen.some(({ model }) => mayHave(model, "vision"))) return "";
  const seeing = replicas(status).find(({ model }) => model.capabilities.includes("vision"));
  if (!seeing) return "No model on this server reads pictures.";
  const subject = choice.model ? `${choice.model} doesn't read` : `No model on ${choice.device} reads`;
  return `${subject} pictures, but ${seeing.model.name} on ${seeing.worker.name} does.`;
}
