// Builds the page's nodes. A string becomes a text node or an attribute's value, and never markup.

const isShown = (child) => child || child === 0;

export const byId = (id) => document.getElementById(id);

/**
 * `element("button.quiet", { type: "button", onclick }, "Copy")`
 *
 * The attributes are optional. `on…` adds a listener, and `style` takes an object of CSS
 * properties. An attribute that is false or missing is left out, as is an empty child.
 */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ").trim();
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) setAttribute(node, name, value);
  for (const child of children.flat(Infinity).filter(isShown)) node.append(child);
  return node;
}

function setAttribute(node, name, value) {
  if (name.startsWith("on")) {
    node.addEventListener(name.slice("on".length), value);
  } else if (name === "style") {
    for (const property of Object.entries(value)) node.style.setProperty(...property);
  } else if (value !== false && value !== null && value !== undefined) {
    node.setAttribute(name, value === true ? "" : value);
  }
}

/**
 * Makes a parent's children look like `fresh`, and changes only what differs. So focus, selected
 * text, scrolling and open `<details>` survive.
 *
 * A child with `data-key` is matched by it, and any other by its position. A node that stays keeps
 * its listeners, so put into its key whatever they depend on.
 */
export function update(parent, ...fresh) {
  const wanted = fresh.flat(Infinity).filter(isShown).map(asNode);
  const keyed = new Map([...parent.children].map((old) => [keyOf(old), old]));
  const unkeyed = [...parent.childNodes].filter((old) => keyOf(old) === undefined).values();
  const children = wanted.map((node) => {
    const key = keyOf(node);
    const old = key === undefined ? unkeyed.next().value : keyed.get(key);
    keyed.delete(key);
    return old?.nodeName === node.nodeName ? patch(old, node) : node;
  });
  const staying = new Set(children);
  for (const old of [...parent.childNodes]) if (!staying.has(old)) old.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

const asNode = (child) => (child instanceof Node ? child : new Text(child));
const keyOf = (node) => node.dataset?.key;

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old instanceof Text) {
    // Text that only grows keeps its selection.
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    // The page's policy forbids the attribute, but not the property.
    else if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  update(old, [...fresh.childNodes]);
  return old;
}

/** A short label. Its tone is "good", "busy", "bad", "accent" or none. */
export const pill = (text, tone = "") => element(`span.pill.${tone}`, text);

/** A button that copies what `read()` gives, and says how that went. */
export function copyButton(read, label = "Copy") {
  const button = element("button.quiet.small", { type: "button", onclick: copy }, label);
  async function copy() {
    button.textContent = (await toClipboard(read(), button)) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = label), 1500);
  }
  return button;
}

async function toClipboard(text, button) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that came over plain HTTP from another machine has only the older way.
  const field = element("textarea.unseen", text);
  button.after(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  button.focus();
  return copied;
}

const NAME_TAIL_CHARACTERS = 10;

/** A name on one line. Where it doesn't fit it loses its middle, since a fleet's names differ at the end. */
export function shortName(name) {
  const characters = [...name];
  const tail = characters.splice(-NAME_TAIL_CHARACTERS).join("");
  return element("span.name", { title: name }, characters.length > 0 && element("span.head", characters.join("")), element("span.tail", tail));
}

/** One entry of a `<dl>`. */
export const figure = (name, ...value) => element("div", element("dt", name), element("dd", value));

export const percent = (part, whole) => `${whole ? Math.min(100, (100 * part) / whole).toFixed(2) : 0}%`;
