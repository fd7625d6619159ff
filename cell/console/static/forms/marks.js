// Saying what is wrong next to the field that it is wrong in.

import { fill, h } from "../dom.js";
import { button } from "../widgets.js";

let made = 0;

/** A field's name, its hint and, when there is one, its fault. */
export class Mark {
  #target;
  #fault = h("small", { class: "fault", "data-tone": "bad", id: `fault-${(made += 1)}` });
  #readings = h("div", { class: "readings" });

  /** `target` is the control, or a `fieldset` of them. */
  constructor(label, target, hint) {
    this.label = label;
    this.#target = target;
    this.notes = [hint && h("small", { id: `hint-${made}` }, hint), this.#fault, this.#readings];
    target.setAttribute("aria-describedby", `${hint ? `hint-${made} ` : ""}${this.#fault.id}`);
    target.addEventListener("input", () => this.show(null));
  }

  /** Each of the `readings` gets a button, which types its text into the control. */
  show(fault, readings = []) {
    this.#target.ariaInvalid = fault ? "true" : null;
    fill(this.#fault, fault && `This ${fault}.`);
    const offer = ([words, text]) => button(words, () => this.#type(text));
    fill(this.#readings, readings.map(offer));
  }

  #type(text) {
    this.#target.value = text;
    this.#target.focus();
    this.#target.dispatchEvent(new Event("input", { bubbles: true }));
  }

  focus() {
    (this.#target.querySelector("input, select, textarea, button") ?? this.#target).focus();
  }
}

/** One reading of a form: the mark of each place in the answers, and the faults that were found. */
export class Reading {
  #marks = new Map();
  #faults = new Map();

  /** Gives what `read` gives. If that throws, the place has a fault. */
  at(path, mark, read) {
    this.#marks.set(JSON.stringify(path), mark);
    mark.show(null);
    try {
      return read();
    } catch (error) {
      this.blame(path, error.message, error.readings);
      return null;
    }
  }

  /** A place with no field of its own, as inside JSON, is blamed on the nearest field around it. */
  blame(path, fault, readings = []) {
    const depth = [...path, null].findLastIndex((_, at) =>
      this.#marks.has(JSON.stringify(path.slice(0, at))),
    );
    const mark = this.#marks.get(JSON.stringify(path.slice(0, depth)));
    const inside = path.slice(depth).map((step) => (typeof step === "number" ? step + 1 : step));
    const text = inside.length ? `has “${inside.join(" › ")}”, which ${fault}` : fault;
    if (!this.#faults.has(mark)) this.#faults.set(mark, [text, readings]);
  }

  /** Show the faults, if there are any, and throw an error that names their fields. */
  check() {
    const marks = [...new Set(this.#marks.values())].filter((mark) => this.#faults.has(mark));
    if (!marks.length) return;
    for (const mark of marks) mark.show(...this.#faults.get(mark));
    marks[0].focus();
    throw new Error(`nothing was done. Please correct: ${marks.map((mark) => mark.label).join(", ")}`);
  }
}
