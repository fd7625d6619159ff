// What a person has typed and not yet sent. It stays in this tab, until it is closed or they sign out.

import { identity } from "../api.js";

export class Draft {
  #key;
  #values;

  /** `name` is a list that says which form it is of. */
  constructor(...name) {
    this.#key = JSON.stringify([identity(), ...name]);
    this.#values = new Map(JSON.parse(storage()?.getItem(this.#key) ?? "[]"));
  }

  /** The rest of the names of this person's drafts whose name begins with `kind`. */
  static named(kind) {
    const start = `${JSON.stringify([identity(), kind]).slice(0, -1)},`;
    const keys = Object.keys(storage() ?? {}).filter((key) => key.startsWith(start));
    return keys.map((key) => JSON.parse(key).slice(2));
  }

  get(field) {
    return this.#values.get(field);
  }

  set(field, value) {
    this.#values.set(field, value);
    try {
      storage()?.setItem(this.#key, JSON.stringify([...this.#values]));
    } catch {
      storage().removeItem(this.#key); // The storage is full, and an older draft would mislead.
    }
  }

  /** Give a control what it held, or else `initial`, and keep what it is given from now on. */
  bind(field, control, initial) {
    const property = control.type === "checkbox" ? "checked" : "value";
    control[property] = this.get(field) ?? initial;
    control.addEventListener("input", () => this.set(field, control[property]));
    return control;
  }

  discard() {
    storage()?.removeItem(this.#key);
  }
}

/** Null where the browser's settings forbid it. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}
