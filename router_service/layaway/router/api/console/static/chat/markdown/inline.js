// Code spans, emphasis and links, in one pass over the text.
// HTML and entities stay as they were written, and so do the brackets of LaTeX, as in \(x\).

import { element } from "../../dom.js";

/** Only the latest marks can still be closed, which bounds both the search and the nesting. */
const MAX_OPEN_MARKS = 16;

const TOKEN = /\\[!#$*+\-.<>\\_`|~]|\\[[\]]|`+|\*+|_+|~+|!?\[|\]|<?https?:\/\/[^\s<>[\]*`"]+>?/g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\))+)(?: "[^"\n]{0,256}")?\)/y;
const UNFINISHED_DESTINATION = /(?:\([^\s()]*)?$/y;
const SPACE = /\s/;
const ASCII_WORD = /[A-Za-z0-9]/;
const WORD = /[\p{L}\p{N}]/u;

/** `unfinished` says that more text will come, so marks that are still open count as closed. */
export function parseInline(text, unfinished = false) {
  return new InlineParser(text, unfinished).parse();
}

class InlineParser {
  #text;
  #unfinished;
  #codeEnds;
  #at = 0;
  #nodes = [];
  /** Each is `{mark, index}`. Its mark stands as text at `#nodes[index]` until it is closed. */
  #open = [];

  constructor(text, unfinished) {
    this.#text = text;
    this.#unfinished = unfinished;
    this.#codeEnds = findCodeEnds(text);
  }

  parse() {
    for (;;) {
      TOKEN.lastIndex = this.#at;
      const match = TOKEN.exec(this.#text);
      this.#nodes.push(this.#text.slice(this.#at, match?.index));
      if (!match) break;
      this.#at = TOKEN.lastIndex;
      this.#read(match[0], match.index);
    }
    if (this.#unfinished) this.#closeEmphasis();
    return joinText(this.#nodes);
  }

  #read(token, start) {
    if (token[0] === "\\") this.#nodes.push("[]".includes(token[1]) ? token : token[1]);
    else if (token[0] === "`") this.#code(token, start);
    else if ("*_~".includes(token[0])) this.#emphasis(token, start);
    else if (token.endsWith("[")) this.#push(token);
    else if (token === "]") this.#link();
    else this.#address(token, start);
  }

  #push(mark) {
    if (this.#open.length === MAX_OPEN_MARKS) this.#open.shift();
    this.#open.push({ mark, index: this.#nodes.length });
    this.#nodes.push(mark);
  }

  /** Takes out the mark at this depth, and returns all that came after it. */
  #takeFrom(depth) {
    const [{ index }] = this.#open.splice(depth);
    return joinText(this.#nodes.splice(index).slice(1));
  }

  #code(ticks, start) {
    const end = this.#codeEnds.get(start) ?? (this.#unfinished ? this.#text.length : null);
    if (end === null) {
      this.#nodes.push(ticks);
      return;
    }
    const code = this.#text.slice(this.#at, end);
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    if (code) this.#nodes.push(element("code", padded ? code.slice(1, -1) : code));
    this.#at = end + ticks.length;
  }

  #emphasis(run, start) {
    const [before, after] = [this.#text[start - 1] ?? " ", this.#text[this.#at] ?? " "];
    // Inside a word, as in snake_case or 2*3*4, these characters mean themselves.
    const word = run[0] === "_" ? WORD : ASCII_WORD;
    const known = run[0] === "~" ? run.length === 2 : run.length <= 3;
    let rest = run;
    if (known && !SPACE.test(before) && !word.test(after)) rest = this.#close(run);
    if (!rest || (this.#unfinished && this.#at === this.#text.length)) return;
    const opens = known && rest === run && !SPACE.test(after) && !word.test(before);
    if (opens) this.#push(rest);
    else this.#nodes.push(rest);
  }

  /** Closes as many open marks as `run` is long enough for, and returns what is left of it. */
  #close(run) {
    while (run) {
      // A * doesn't close a **, since it may open emphasis inside it.
      const fits = ({ mark }) => mark[0] === run[0] && (mark.length !== 2 || run.length > 1);
      const depth = this.#open.findLastIndex(fits);
      if (depth < 0) break;
      const { mark } = this.#open[depth];
      const used = Math.min(mark.length, run.length);
      const children = this.#takeFrom(depth);
      if (used < mark.length) this.#push(mark.slice(used));
      this.#nodes.push(emphasised(mark.slice(0, used), children));
      run = run.slice(used);
    }
    return run;
  }

  #closeEmphasis() {
    for (let depth = this.#open.length - 1; depth >= 0; depth--) {
      const { mark } = this.#open[depth];
      if (!mark.endsWith("[")) this.#nodes.push(emphasised(mark, this.#takeFrom(depth)));
    }
  }

  /** An image becomes a link to it, because showing it would call another server. */
  #link() {
    const depth = this.#open.findLastIndex(({ mark }) => mark.endsWith("["));
    const destination = depth >= 0 && this.#peek(DESTINATION);
    const address = destination && webAddress(destination[1]);
    if (address) {
      const prefix = this.#open[depth].mark === "![" ? "Picture: " : "";
      const label = this.#takeFrom(depth);
      this.#nodes.push(link(address, prefix, label.length ? label : address));
      this.#at += destination[0].length;
      // A link can't hold another.
      this.#open = this.#open.filter(({ mark }) => !mark.endsWith("["));
    } else if (depth >= 0 && this.#unfinished && this.#peek(UNFINISHED_DESTINATION)) {
      this.#nodes.push(element("span", this.#takeFrom(depth)));
      this.#at = this.#text.length;
    } else {
      if (depth >= 0) this.#open.splice(depth, 1);
      this.#nodes.push("]");
    }
  }

  #address(token, start) {
    const bracketed = token.startsWith("<") && token.endsWith(">");
    const opening = token.startsWith("<") && !bracketed ? "<" : "";
    const written = bracketed ? token.slice(1, -1) : withoutPunctuation(token.slice(opening.length));
    const address = webAddress(written);
    this.#nodes.push(...(address ? [opening, link(address, written)] : [token]));
    if (address && !bracketed) this.#at = start + opening.length + written.length;
  }

  #peek(pattern) {
    pattern.lastIndex = this.#at;
    return pattern.exec(this.#text);
  }
}

/** For each run of backticks, where the next run of the same length starts. */
function findCodeEnds(text) {
  const ends = new Map();
  const latest = new Map();
  for (const { 0: ticks, index } of text.matchAll(/`+/g)) {
    if (latest.has(ticks.length)) ends.set(latest.get(ticks.length), index);
    latest.set(ticks.length, index);
  }
  return ends;
}

function emphasised(mark, children) {
  if (mark === "~~") return element("del", children);
  if (mark.length === 3) return element("em", element("strong", children));
  return element(mark.length === 2 ? "strong" : "em", children);
}

/** Null for anything but http and https. */
function webAddress(text) {
  return /^https?:\/\//i.test(text) && URL.canParse(text) ? new URL(text).href : null;
}

/** An address in the label is only text there. */
function link(href, ...label) {
  const anchor = element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
  for (const inner of anchor.querySelectorAll("a")) inner.replaceWith(inner.textContent);
  return anchor;
}

/** A bare address, less the punctuation of the sentence around it. */
function withoutPunctuation(text) {
  let spareClosers = text.split(")").length - text.split("(").length;
  let end = text.length;
  while (".,:;!?'_~>。，".includes(text[end - 1]) || (text[end - 1] === ")" && spareClosers-- > 0)) end--;
  return text.slice(0, end);
}

function joinText(nodes) {
  const joined = [];
  for (const each of nodes) {
    if (typeof each === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += each;
    else if (each) joined.push(each);
  }
  return joined;
}
