// A JSON value for someone who does not read JSON.

import { isMap } from "./api.js";
import { h } from "./dom.js";
import { asText, count, nameOf } from "./format.js";
import { numberText } from "./forms/numbers.js";
import { button, facts, table } from "./widgets.js";

const AT_ONCE = 100;
const MOST_COLUMNS = 6;

export function readable(value) {
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (typeof value === "number") return numberText(value);
  if (value === null) return soft("none");
  const entries = isMap(value) ? Object.entries(value) : Array.isArray(value) ? value : null;
  if (value === "" || entries?.length === 0) return soft("empty");
  if (!entries) return asText(value);
  return inParts(entries, isMap(value) ? pairs : items);
}

function pairs(entries) {
  return facts(entries.map(([name, value]) => [nameOf(name), readable(value)]));
}

function items(values) {
  const names = values.every(isMap) ? [...new Set(values.flatMap(Object.keys))] : [];
  if (!names.length || names.length > MOST_COLUMNS) {
    const item = (value) => h("li", {}, readable(value));
    return h("ul", {}, values.map(item));
  }
  const row = (value) => names.map((name) => Object.hasOwn(value, name) && readable(value[name]));
  return table(names.map(nameOf), values.map(row));
}

/** Drawing all of a long list at once would stop the page. */
function inParts(all, draw, from = 0) {
  const left = all.length - from - AT_ONCE;
  const more = ({ target }) => target.replaceWith(...inParts(all, draw, from + AT_ONCE));
  const rest = left > 0 ? [button(`Show more (${count(left, "entry", "entries")} left)`, more)] : [];
  return [draw(all.slice(from, from + AT_ONCE)), ...rest];
}

function soft(text) {
  return h("i", { class: "soft" }, text);
}
