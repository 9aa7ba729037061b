// The chat's state, as plain data that can be stored. The page shows it and the request is made
// from it, so what is shown is what is sent.
//
// A question is `{text, pictures}`, and so is the draft. An exchange is a question and its reply.

export const emptyDraft = () => ({ text: "", pictures: [] });

export const emptyChat = () => ({ model: "", device: "", system: "", exchanges: [], draft: emptyDraft() });

/** It is the request's `x-request-id` too. `randomUUID` is missing on plain HTTP. */
export function newId() {
  const values = crypto.getRandomValues(new Uint32Array(3));
  return `chat-${Array.from(values, (value) => value.toString(16).padStart(8, "0")).join("")}`;
}

/** `ending` is empty while it runs, and then "stop", "length", "stopped", "left" or "failed". */
function newReply(model) {
  return { id: newId(), model, text: "", reasoning: "", attempts: [], ending: "" };
}

export const runningReply = (chat) => chat.exchanges.findLast(({ reply }) => !reply.ending)?.reply;

export function askDraft(chat) {
  chat.exchanges.push({ question: chat.draft, reply: newReply(chat.model) });
  chat.draft = emptyDraft();
}

/** The earlier reply is kept until the new one has ended, in case that one never begins. */
export function askAgain(chat) {
  const last = chat.exchanges.at(-1);
  Object.assign(last, { earlier: last.reply, reply: newReply(chat.model) });
}

/**
 * Ends the running reply early. One that has written nothing is withdrawn, and its question goes
 * back to the draft, because many chat templates refuse two questions in a row. The draft keeps the
 * pictures of both, even if they are more than a message may have.
 * Returns "kept", "withdrawn", or "restored" if the earlier reply has its place back.
 */
export function interrupt(chat, ending) {
  const last = chat.exchanges.at(-1);
  if (last.reply.text || last.reply.reasoning) {
    finish(chat, ending);
    return "kept";
  }
  if (last.earlier) {
    last.reply = last.earlier;
    delete last.earlier;
    return "restored";
  }
  const { question } = chat.exchanges.pop();
  chat.draft = {
    text: [question.text, chat.draft.text].filter(Boolean).join("\n\n"),
    pictures: [...question.pictures, ...chat.draft.pictures],
  };
  return "withdrawn";
}

export function finish(chat, ending) {
  const last = chat.exchanges.at(-1);
  last.reply.ending = ending;
  delete last.earlier;
}

export const questionsOf = (chat) => chat.exchanges.map(({ question }) => question);

/** A picture has no `url`, and isn't sent, if it didn't fit into storage before a reload. */
export const picturesToSend = (question) => question.pictures.filter(({ url }) => url);

/** Those of the draft too. */
export function picturesOf(chat) {
  return [...questionsOf(chat), chat.draft].flatMap(({ pictures }) => pictures);
}

/** The body of the chat completion that asks for the last exchange's reply. */
export function requestBody({ model, device, system, exchanges }) {
  const turns = exchanges.flatMap(({ question, reply }) => [userMessage(question), assistantMessage(reply)]);
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  return { model, device, messages: [...opening, ...turns.slice(0, -1)], stream: true };
}

function userMessage(question) {
  const { text } = question;
  const images = picturesToSend(question).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const words = text ? [{ type: "text", text }] : [];
  return { role: "user", content: images.length ? [...images, ...words] : text };
}

function assistantMessage({ text, reasoning }) {
  return { role: "assistant", content: text, ...(reasoning && { reasoning_content: reasoning }) };
}
