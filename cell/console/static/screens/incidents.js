// The runs that need an operator.

import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { incidentButtons } from "../incident.js";
import { poll } from "../polling.js";
import { badge, code, empty, facts, pager, runLink, time } from "../widgets.js";

const PAGE_SIZE = 20;

export function incidentsScreen({ query, signal }) {
  const [notice, list] = [h("div", {}), h("div", { class: "stack column" })];
  const refresh = poll(signal, notice, async () => {
    const page = await api.get("/v1/incidents", { cursor: query.cursor, limit: PAGE_SIZE }, signal);
    redraw(list, page, () => [
      page.runs.length ? page.runs.map((run) => card(run, refresh)) : empty("No run needs an operator."),
      pager("incidents", query, page.cursor),
    ]);
  });
  return [h("h1", {}, "Incidents"), notice, list];
}

function card(run, refresh) {
  const about = [
    ["Run", runLink(run.id)],
    ["Label", run.label],
    ["Started", time(run.started)],
  ];
  const held = (step) => [
    h("h3", {}, runLink(run.id, step.node, { step: step.path }), h("small", {}, `attempt ${step.attempt}`)),
    code(step.why),
    incidentButtons(run.id, step, refresh),
  ];
  return h(
    "article",
    { class: "card stack" },
    h("div", { class: "heading" }, h("h2", {}, run.workflow), badge(run.status)),
    facts(about, "strip"),
    (run.withheld ?? run.error) && code(run.withheld ?? run.error),
    run.steps.map(held),
  );
}
