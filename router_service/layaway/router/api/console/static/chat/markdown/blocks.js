// Paragraphs, headings, rules, fenced code, quotes, lists and tables.
// It follows what models write where that differs from CommonMark: a line break stays one,
// indented text isn't code, and two spaces are enough to nest under any list item.

import { copyButton, element } from "../../dom.js";
import { parseInline } from "./inline.js";

/** Each level reads its lines once more. Past this depth, quotes and lists stay text. */
const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;
const TAB_COLUMNS = 4;

const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})[ \t]/;
const QUOTE = /^[ \t]*> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])(?:[ \t]{1,4}|$)/;

/**
 * Returns the blocks' elements, and the index of each one's first line.
 * `unfinished` says that the last line may grow, and that more may follow.
 */
export function parseBlocks(lines, unfinished, depth = 0) {
  const source = { lines, unfinished, depth };
  const [blocks, starts] = [[], []];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    const read = readerAt(source, start) ?? readParagraph;
    const [block, end] = read(source, start);
    blocks.push(block);
    starts.push(start);
    start = end;
  }
  return { blocks, starts };
}

/** The blocks inside a quote or a list's item, which ends at line `end` of the source. */
function parseNested(source, lines, end) {
  return parseBlocks(lines, stillGrows(source, end), source.depth + 1).blocks;
}

/** A reader takes the source and a block's first line, and returns the block and its end. */
function readerAt(source, index) {
  const line = source.lines[index];
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (isRule(line)) return readRule;
  if (source.depth < MAX_DEPTH && QUOTE.test(line)) return readQuote;
  if (source.depth < MAX_DEPTH && ITEM.test(line)) return readList;
  return startsTable(source, index) ? readTable : null;
}

/** The first line from `start` on that fails the test. */
function endOf({ lines }, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

const stillGrows = ({ lines, unfinished }, end) => unfinished && end === lines.length;
const isBlank = (line) => !line.trim();
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replace(/[ \t]/g, ""));

function readParagraph(source, start) {
  const end = endOf(source, start + 1, (line, index) => !isBlank(line) && !interrupts(source, index));
  const indent = indentOf(source.lines[start]);
  const lines = source.lines.slice(start, end).map((line) => dedent(line, indent).trimEnd());
  return [element("p", parseInline(lines.join("\n"), stillGrows(source, end))), end];
}

/** A bare marker, such as the "42." that ends a sentence, starts no list there. */
function interrupts(source, index) {
  const read = readerAt(source, index);
  return read && !(read === readList && isBlank(source.lines[index].replace(ITEM, "")));
}

/** The page has its own h1 and h2, so a reply's headings start at h3. */
function readHeading(source, start) {
  const [opening, { length: level }] = HEADING.exec(source.lines[start]);
  const text = source.lines[start].slice(opening.length).trim().replace(/ #+$/, "");
  const children = parseInline(text, stillGrows(source, start + 1));
  return [element(`h${Math.min(level + 2, 6)}`, children), start + 1];
}

function readRule(_, start) {
  return [element("hr"), start + 1];
}

function readCode(source, start) {
  const first = source.lines[start];
  const [opening, fence] = FENCE.exec(first);
  const indent = indentOf(first);
  const closes = (line) => {
    const mark = line.trim();
    return mark.startsWith(fence) && !mark.replaceAll(fence[0], "") && indentOf(line) < indent + 4;
  };
  const end = endOf(source, start + 1, (line) => !closes(line));
  const code = source.lines.slice(start + 1, end).map((line) => dedent(line, indent)).join("\n");
  return [codeBlock(first.slice(opening.length).trim(), code), end + 1];
}

function codeBlock(language, code) {
  // The block may grow after its button is made, so the button reads the page.
  const copy = copyButton(() => copy.closest("figure").querySelector("code").textContent, "Copy code");
  return element("figure",
    element("figcaption", element("span.clipped", language), copy),
    element("pre", { tabindex: 0 }, element("code", code)));
}

function readQuote(source, start) {
  const end = endOf(source, start, (line) => QUOTE.test(line));
  const lines = source.lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", parseNested(source, lines, end)), end];
}

function readList(source, start) {
  const { lines } = source;
  const [, number] = ITEM.exec(lines[start]);
  const isItem = (line) => ITEM.test(line) && !ITEM.exec(line)[1] === !number && !isRule(line);
  const items = [];
  let end = start;
  while (end < lines.length && isItem(lines[end])) {
    const [item, next] = readItem(source, end);
    items.push(item);
    end = next;
  }
  // "42." alone is an answer, not a list.
  const bare = items.length === 1 && !items[0].hasChildNodes();
  if (bare) return [element("p", lines[start].trim()), end];
  return [number ? element("ol", { start: Number(number) }, items) : element("ul", items), end];
}

function readItem(source, start) {
  const first = source.lines[start];
  const [marker] = ITEM.exec(first);
  const indent = indentOf(first);
  const end = endOf(source, start + 1, (line) => isBlank(line) || indentOf(line) >= indent + 2);
  const width = indent + marker.trimStart().length;
  const rest = source.lines.slice(start + 1, end).map((line) => dedent(line, width));
  const lines = [first.slice(marker.length)].concat(rest);
  return [element("li", parseNested(source, lines, end)), end];
}

function startsTable(source, index) {
  const [header, divider] = [source.lines[index], source.lines[index + 1]];
  if (!header.includes("|")) return false;
  const columns = cellsOf(header).length;
  if (columns > MAX_COLUMNS) return false;
  // A header whose divider is yet to come is shown as a table already, and not as pipes.
  if (stillGrows(source, index + 1)) return header.startsWith("|");
  const dividers = divider?.includes("|") ? cellsOf(divider) : [];
  return dividers.length === columns && dividers.every((cell) => /^:?-+:?$/.test(cell));
}

function readTable(source, start) {
  const { lines } = source;
  const alignments = cellsOf(lines[start + 1] ?? lines[start]).map(alignmentOf);
  const isRow = (line, index) => line.includes("|") && [null, readTable].includes(readerAt(source, index));
  const end = endOf(source, start + 2, isRow);
  const row = (index, tag) => tableRow(lines[index], tag, alignments, stillGrows(source, index + 1));
  const body = lines.slice(start + 2, end).map((_, offset) => row(start + 2 + offset, "td"));
  const table = element("table", element("thead", row(start, "th")), element("tbody", body));
  return [element("div.table", { tabindex: 0 }, table), end];
}

/** Cells past the last column join it, so that nothing is dropped. <br> is a cell's line break. */
function tableRow(line, tag, alignments, unfinished) {
  const cells = cellsOf(line);
  if (cells.length > alignments.length) cells.push(cells.splice(alignments.length - 1).join(" | "));
  return element("tr", cells.map((cell, column) => {
    const text = cell.replaceAll("\\|", "|").replace(/<br ?\/?>/g, "\n");
    const children = parseInline(text, unfinished && column === cells.length - 1);
    return element(`${tag}.${alignments[column]}`, children);
  }));
}

function cellsOf(line) {
  const inside = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inside.split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function alignmentOf(divider) {
  if (!divider.endsWith(":")) return "left";
  return divider.startsWith(":") ? "center" : "right";
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", " ".repeat(TAB_COLUMNS)).length;
}

/** Takes off at most this many columns of indentation. */
function dedent(line, columns) {
  let at = 0;
  for (; columns > 0 && (line[at] === " " || line[at] === "\t"); at++) {
    columns -= line[at] === "\t" ? TAB_COLUMNS : 1;
  }
  return line.slice(at);
}
