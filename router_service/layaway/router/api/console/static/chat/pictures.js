// Turns a file into a picture that can be shown, stored and sent: `{id, name, url}`.

import { element } from "../dom.js";
import { bytes } from "../format.js";
import { newId } from "./conversation.js";

export const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
export const MAX_PICTURES = 8;
const MAX_FILE_BYTES = 20 * 2 ** 20;
const MAX_PIXELS = 52_000_000;

// Every picture travels with every turn and is stored in the tab, so a larger one is scaled down.
const MAX_SIDE = 2048;
const MAX_UNCHANGED_BYTES = 2 ** 19;
const JPEG_QUALITY = 0.88;

export const PICTURE_LIMITS =
  `Up to ${MAX_PICTURES} pictures in a message: PNG, JPEG, WebP or GIF, of ${bytes(MAX_FILE_BYTES)} or less.`;

/** Throws an error whose message is for the person who chose the file. */
export async function readPicture(file) {
  const refusal = (why) => new Error(`${file.name} ${why}.`);
  if (!PICTURE_TYPES.includes(file.type)) throw refusal("isn't a PNG, JPEG, WebP or GIF");
  if (file.size > MAX_FILE_BYTES) throw refusal(`is larger than ${bytes(MAX_FILE_BYTES)}`);
  const image = await dataUrl(file).then(loadImage).catch(() => {
    throw refusal("can't be read as a picture");
  });
  const { width, height } = image;
  if (width * height > MAX_PIXELS) throw refusal(`has more than ${MAX_PIXELS / 1e6} million pixels`);
  const unchanged = file.size <= MAX_UNCHANGED_BYTES && Math.max(width, height) <= MAX_SIDE;
  return { id: newId(), name: file.name, url: unchanged ? image.src : scaledDown(image) };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

/** This reads the size. The pixels are decoded only when it is drawn. */
function loadImage(src) {
  return new Promise((resolve, reject) => {
    const image = element("img", { src, onload: () => resolve(image), onerror: reject });
  });
}

function scaledDown(image) {
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = element("canvas", { width, height }).getContext("2d");
  // Transparent areas become white, as they do on the server.
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

export function pictureView({ name, url }) {
  if (url) return element("img.picture", { src: url, alt: name, title: name });
  return element("span.picture.missing", `${name} didn't fit into the browser's storage, and is no longer sent.`);
}
