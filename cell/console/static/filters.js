// A form whose fields are the query of a screen's address.

import { h } from "./dom.js";
import { capital } from "./format.js";
import { address } from "./routes.js";
import { field } from "./widgets.js";

/** `toQuery` turns the fields that were filled in, as pairs, into those of the address. */
export function filterForm(screen, filtered, controls, toQuery = (pairs) => pairs) {
  function onsubmit(event) {
    event.preventDefault();
    const given = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = address(screen, Object.fromEntries(toQuery(given.filter(([, value]) => value))));
  }
  const clear = filtered && h("a", { class: "button", href: address(screen) }, "Clear");
  const buttons = h("div", { class: "buttons" }, h("button", { class: "primary" }, "Filter"), clear);
  return h("form", { class: "filters", role: "search", onsubmit }, controls, buttons);
}

export function textFilter(query, name, label = capital(name)) {
  return field(label, h("input", { name, value: query[name] }));
}

export function periodFilters(query) {
  const input = (name) => h("input", { type: "datetime-local", name, value: query[name] });
  return [field("Since", input("since")), field("Until", input("until"))];
}

/** For the API. What is no time goes as it is, to be refused: leaving it out would widen the list. */
export function period({ since, until }) {
  const asked = (text) => text && (new Date(text).toJSON() ?? text);
  return { since: asked(since), until: asked(until) };
}
