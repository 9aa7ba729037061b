// The system prompt's editor. Folded, it shows the prompt's start, so that none is sent unseen.

import { element, update } from "../dom.js";

const PREVIEW_CHARACTERS = 200;

export class SystemPrompt {
  #preview = element("span.clipped");
  toggle = element("button.quiet.small.system", { type: "button", "aria-expanded": "false" }, element("b", "System prompt"), this.#preview);
  editor = element("textarea.system", {
    rows: 3, hidden: true, "aria-label": "System prompt", placeholder: "Instructions that are sent before every message",
  });

  constructor(onChange) {
    this.editor.addEventListener("input", () => onChange(this.editor.value));
    this.toggle.addEventListener("click", () => {
      this.editor.hidden = !this.editor.hidden;
      this.toggle.ariaExpanded = !this.editor.hidden;
      this.editor.focus();
    });
  }

  show(text) {
    if (this.editor.value !== text) this.editor.value = text;
    update(this.#preview, text.trim().slice(0, PREVIEW_CHARACTERS));
  }
}
