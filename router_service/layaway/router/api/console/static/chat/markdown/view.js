// Shows Markdown that may still be growing. The parsers make elements and text nodes directly,
// and only their own code names a tag or an attribute, so no text can become markup.

import { element, update } from "../../dom.js";
import { parseBlocks } from "./blocks.js";

/** The last line can still join the block before its own, so the last two blocks may change. */
const OPEN_BLOCKS = 2;
/** A line that has only these so far may turn out to be a fence, a divider or a list's marker. */
const UNDECIDED = /^(?:[\s`~*_#>|:+-]{0,400}|\s{0,40}\d{1,3}[.)]? ?)$/;

export class MarkdownView {
  element = element("div.markdown");
  /** The holders of the blocks that may still change, and the length of the text before them. */
  #open = [];
  #settledLength = 0;

  /** Each text must begin with the one before. Only the blocks at its end are parsed again. */
  show(text, unfinished = false) {
    const written = text.slice(this.#settledLength).split("\n");
    const lines = written.map((line) => (line.endsWith("\r") ? line.slice(0, -1) : line));
    if (unfinished && UNDECIDED.test(lines.at(-1))) lines.pop();
    const { blocks, starts } = parseBlocks(lines, unfinished);

    for (const spare of this.#open.splice(blocks.length)) spare.remove();
    blocks.forEach((block, index) => {
      this.#open[index] ??= this.element.appendChild(element("div"));
      update(this.#open[index], block);
    });

    const settled = blocks.length - OPEN_BLOCKS;
    if (settled <= 0) return;
    this.#settledLength += written.slice(0, starts[settled]).join("\n").length + 1;
    this.#open = this.#open.slice(settled);
  }
}
