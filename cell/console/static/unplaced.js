// The steps that no live cell can run.

import * as api from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { runLink, table } from "./widgets.js";

const LISTED = 20;

export async function loadUnplaced(signal) {
  const found = { runs: [], cursor: null };
  do {
    const { runs, cursor } = await api.get("/v1/unplaced", { limit: LISTED, cursor: found.cursor }, signal);
    Object.assign(found, { runs: [...found.runs, ...runs], cursor });
  } while (found.cursor && found.runs.length < LISTED);
  return found;
}

export function unplacedSteps({ runs, cursor }) {
  const title = "Steps that no cell can run";
  return (
    runs.length > 0 &&
    h(
      "section",
      { class: "stack", "aria-label": title },
      h("h2", {}, title),
      h("small", {}, "Each goes on by itself once a cell that fits has joined."),
      table(["Workflow", "Label", "Step", "Why"], runs.flatMap(rows)),
      cursor && h("small", {}, "These are the newest. Older runs may wait too."),
    )
  );
}

/** One for each reason, since all the items of a fan-out have the same. */
function rows(run) {
  const lead = () => [runLink(run.id, h("strong", {}, run.workflow)), run.label];
  if (!run.steps.length) return [[...lead(), null, `Withheld: ${run.withheld}`]];
  return [...Map.groupBy(run.steps, (step) => step.why)].map(([why, [{ node, path }, ...others]]) => [
    ...lead(),
    [path.length ? runLink(run.id, node, { step: path }) : "All of it", more(others)],
    why,
  ]);
}

function more(steps) {
  return steps.length > 0 && h("span", { class: "chip" }, `and ${count(steps.length, "more step")}`);
}
