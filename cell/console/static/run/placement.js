// The ladder's reasoning: what it journalled for an attempt, and what it would say now.

import * as api from "../api.js";
import { fill, h } from "../dom.js";
import { problem } from "../widgets.js";

export function decision({ cell, detail: { ranked, decided_by: rung, excluded = {} } }) {
  const dropped = Object.entries(excluded).map(([name, number]) => `${number} by ${name}`);
  const order =
    ranked && `Ranked ${ranked.join(", ")}; ${rung ? `the rung ${rung} decided` : "the best were level"}.`;
  return [order ?? `Only ${cell} fitted.`, dropped.length > 0 && ` Excluded: ${dropped.join(", ")}.`];
}

export function ladder(run, node) {
  const body = h("div", { class: "stack" });
  async function ontoggle({ target }) {
    if (!target.open) return;
    try {
      fill(body, (await api.get(api.ofRun(run, "placement"), { address: node.address })).map(ruling));
    } catch (error) {
      fill(body, problem(error));
    }
  }
  return h(
    "details",
    { class: "ladder", ontoggle },
    h("summary", {}, "Where it would run now, and why"),
    body,
  );
}

function ruling({ offer, summary, decided_by: rung, cells }) {
  const need = offer ? `Needs ${offer}.` : "It only decides, so it runs on the run's coordinator.";
  return [h("p", {}, `${need} ${summary}.`, rung && ` The rung ${rung} decides.`), cells.map(standing)];
}

function standing({ name, excluded, reasons }, at) {
  const mark = excluded ? `excluded by ${excluded}` : `rank ${at + 1}`;
  const rung = ({ met, rung, text }) =>
    h(
      "li",
      { "data-tone": met ? "good" : "bad" },
      h("span", { role: "img", "aria-label": met ? "met" : "not met" }, met ? "✓" : "✕"),
      h("small", {}, rung),
      text,
    );
  return h(
    "div",
    {},
    h("h3", {}, name, h("span", { class: "badge", "data-tone": excluded ? "bad" : "good" }, mark)),
    h("ul", { class: "rungs" }, reasons.map(rung)),
  );
}
