// The message box, its pictures, the choice of model and device, and Send or Stop.

import { element, update } from "../dom.js";
import { isUp, replicas, whyNoPictures } from "./models.js";
import { PICTURE_LIMITS, PICTURE_TYPES, pictureView } from "./pictures.js";

/** Safari ends an IME's composition before the Enter that confirms it, which then has this code. */
const IME_KEY_CODE = 229;

/** An on-screen keyboard has no Shift+Enter, and covers half the page when the box has the focus. */
const touchScreen = matchMedia("(pointer: coarse)");

export class Composer {
  #box = element("textarea", { rows: 2, placeholder: "Write a message", "aria-label": "Message" });
  #pictures = element("ul.pictures", { "aria-label": "Attached pictures" });
  #files = element("input", { type: "file", accept: PICTURE_TYPES.join(), multiple: true, hidden: true });
  #attach = element("button.quiet.attach", { type: "button", "aria-label": "Attach pictures" });
  #model = element("select", { "aria-label": "Model" });
  #device = element("select", { "aria-label": "Device" });
  #send = element("button.send", { type: "button" });
  element = element("div.composer",
    this.#pictures, this.#box,
    element("div.controls", this.#files, this.#attach, this.#model, this.#device, this.#send));
  #actions;
  #running = false;

  /** `actions` has write(text), choose(choice), mayAttach(), attach(files), detach(id), send() and stop(). */
  constructor(actions) {
    this.#actions = actions;
    this.#box.addEventListener("input", () => actions.write(this.#box.value));
    this.#box.addEventListener("keydown", (event) => this.#onKey(event));
    this.#box.addEventListener("paste", (event) => this.#onPaste(event));
    this.#model.addEventListener("change", () => actions.choose({ model: this.#model.value }));
    this.#device.addEventListener("change", () => actions.choose({ device: this.#device.value }));
    this.#attach.addEventListener("click", () => actions.mayAttach() && this.#files.click());
    this.#files.addEventListener("change", () => {
      actions.attach([...this.#files.files]);
      this.#files.value = "";
    });
    this.#send.addEventListener("click", ({ detail: clicks }) => {
      // The first click of a double click has turned Send into Stop, or Stop into Send.
      if (clicks <= 1) (this.#running ? actions.stop : actions.send)();
      this.focus();
    });
  }

  focus() {
    if (!touchScreen.matches) this.#box.focus();
  }

  showDraft({ text, pictures }, running) {
    this.#running = running;
    if (this.#box.value !== text) this.#box.value = text;
    update(this.#pictures, pictures.map((picture) => this.#attachmentView(picture)));
    update(this.#send, running ? "Stop" : "Send");
    this.#send.classList.toggle("plain", running);
  }

  showChoices(status, choice) {
    showPicker(this.#model, "Any model", choice.model, status, replicas(status), ({ model }) => model.name);
    const offering = replicas(status, { model: choice.model });
    showPicker(this.#device, "Any device", choice.device, status, offering, ({ worker }) => worker.name);
    const refusal = whyNoPictures(status, choice);
    Object.assign(this.#attach, { ariaDisabled: Boolean(refusal), title: refusal || PICTURE_LIMITS });
  }

  #attachmentView(picture) {
    const onclick = () => {
      this.#actions.detach(picture.id);
      this.focus();
    };
    return element("li", { "data-key": picture.id },
      pictureView(picture),
      element("button.remove", { type: "button", "aria-label": `Remove ${picture.name}`, onclick }, "×"));
  }

  #onKey(event) {
    if (event.isComposing || event.keyCode === IME_KEY_CODE) return;
    if (event.key === "Escape" && this.#running) this.#actions.stop();
    const breaksLine = event.shiftKey || (touchScreen.matches && !event.ctrlKey && !event.metaKey);
    if (event.key !== "Enter" || breaksLine) return;
    event.preventDefault();
    if (!this.#running && !event.repeat) this.#actions.send();
  }

  /** Office programs put a picture of the copied text beside it, and then the text is what is meant. */
  #onPaste(event) {
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    this.#actions.attach([...files]);
  }
}

/** The choice stays when the status no longer has it, since the person never made another. */
function showPicker(picker, anyLabel, chosen, status, offered, nameOf) {
  const names = new Set([...offered.map(nameOf), chosen].filter(Boolean));
  const up = new Set(offered.filter(isUp).map(nameOf));
  const option = (value, label) => element("option", { value, "data-key": value }, label);
  const label = (name) => (status && !up.has(name) ? `${name} (unavailable)` : name);
  update(picker, option("", anyLabel), [...names].map((name) => option(name, label(name))));
  if (picker.value !== chosen) picker.value = chosen;
  picker.title = picker.selectedOptions[0].text;
}
