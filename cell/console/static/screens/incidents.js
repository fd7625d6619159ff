// The runs that need an operator.

import * as api from "../api.js";
import { Cards } from "../cards.js";
import { h, redraw } from "../dom.js";
import { incidentButtons } from "../incident.js";
import { poll } from "../polling.js";
import { loadUnplaced, unplacedSteps } from "../unplaced.js";
import { badge, code, empty, facts, pager, runLink, time } from "../widgets.js";

const PAGE_SIZE = 20;

export function incidentsScreen({ query, signal }) {
  const [notice, foot] = [h("div", { class: "pinned" }), h("div", { class: "column" })];
  const cards = new Cards(
    (incident, settle) => card(incident, settle, refresh),
    "This no longer needs an operator.",
    "It is held again: see its new card below.",
  );
  const stranded = h("div", {});
  async function load() {
    const page = { cursor: query.cursor, limit: PAGE_SIZE };
    const { runs, cursor } = await api.get("/v1/incidents", page, signal);
    return { items: new Map(runs.flatMap(incidents)), cursor };
  }
  const refresh = poll(signal, notice, async () => {
    const [{ items, cursor }, unplaced] = await Promise.all([cards.update(load), loadUnplaced(signal)]);
    redraw(stranded, unplaced, () => unplacedSteps(unplaced));
    redraw(foot, [items.size, cursor, unplaced.runs.length], () => [
      items.size + unplaced.runs.length === 0 && empty("No run needs an operator."),
      pager("incidents", query, cursor),
    ]);
  });
  return [h("h1", {}, "Incidents"), cards.element, foot, stranded, notice];
}

/** By key: one for each held step, or one for a run that is held as a whole. */
function incidents(view) {
  const whole = (view.error ?? view.withheld) ? [null] : []; // A summary can trail an incident's end.
  return (view.steps.length ? view.steps : whole).map((step) => [
    JSON.stringify([view.id, step?.incident, view.error]),
    { run: view.id, subject: JSON.stringify([view.id, step?.path]), view, step },
  ]);
}

function card({ view: run, step }, settle, refresh) {
  const about = [
    ["Run", runLink(run.id)],
    ["Label", run.label],
    ["Started", time(run.started)],
  ];
  function resolved(verb) {
    settle("good", `You chose: ${verb}.`);
    refresh();
  }
  return h(
    "article",
    { class: "card stack" },
    h("div", { class: "heading" }, h("h2", {}, run.workflow), badge(run.status)),
    facts(about, "strip"),
    (run.withheld ?? run.error) && code(run.withheld ?? run.error),
    step && [
      h("h3", {}, runLink(run.id, step.node, { step: step.path }), h("small", {}, `attempt ${step.attempt}`)),
      code(step.why),
    ],
    (step && incidentButtons(run.id, step, resolved)) ?? h("div", { class: "buttons" }),
  );
}
