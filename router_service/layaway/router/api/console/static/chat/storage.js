// Keeps the chat in the tab's session storage, beside the key, so that it never outlives the key.
// Browsers allow about 5 MB there. Each picture is an item of its own, and gives way to text.

import { emptyChat, picturesOf } from "./conversation.js";

const CHAT_ITEM = "layaway-chat";
const PICTURE_PREFIX = "layaway-chat-picture:";
/** "1" if the stored chat is behind the page. One digit can be replaced even when storage is full. */
const BEHIND_ITEM = "layaway-chat-behind";

/** `behind` says that the latest changes didn't fit, and are missing. */
export function loadChat() {
  const chat = { ...emptyChat(), ...JSON.parse(sessionStorage.getItem(CHAT_ITEM)) };
  for (const picture of picturesOf(chat)) picture.url = sessionStorage.getItem(PICTURE_PREFIX + picture.id);
  return { chat, behind: sessionStorage.getItem(BEHIND_ITEM) === "1" };
}

/** Returns what didn't fit: "text", "pictures" or "". */
export function saveChat(chat) {
  const pictures = picturesOf(chat).filter(({ url }) => url);
  const urls = new Map(pictures.map(({ id, url }) => [PICTURE_PREFIX + id, url]));
  for (const item of storedPictures()) if (!urls.has(item)) sessionStorage.removeItem(item);

  const text = JSON.stringify(chat, (name, value) => (name === "url" ? undefined : value));
  const textFits = text === JSON.stringify(emptyChat()) ? removeText() : storeText(text);
  const stored = new Set(storedPictures());
  const left = [...urls].filter(([item, url]) => !stored.has(item) && !store(item, url));
  if (!textFits) return "text";
  return left.length ? "pictures" : "";
}

function storeText(text) {
  store(BEHIND_ITEM, "1");
  const spare = storedPictures();
  while (!store(CHAT_ITEM, text)) {
    if (!spare.length) return false;
    sessionStorage.removeItem(spare.pop());
  }
  store(BEHIND_ITEM, "0");
  return true;
}

function removeText() {
  sessionStorage.removeItem(CHAT_ITEM);
  sessionStorage.removeItem(BEHIND_ITEM);
  return true;
}

const storedPictures = () => Object.keys(sessionStorage).filter((item) => item.startsWith(PICTURE_PREFIX));

function store(item, value) {
  try {
    sessionStorage.setItem(item, value);
    return true;
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
    return false;
  }
}
