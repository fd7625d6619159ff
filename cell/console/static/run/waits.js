// What a run waits for, and why.

import { h } from "../dom.js";
import { count } from "../format.js";
import { incidentButtons } from "../incident.js";
import { address } from "../routes.js";
import { badge, button, runLink, time } from "../widgets.js";

const LISTED = 5;
const FIRST = ["approval", "unplaced", "held"];

export function waits(feed, choose) {
  const steps = feed.waits().toSorted((a, b) => FIRST.indexOf(b.state) - FIRST.indexOf(a.state));
  if (!steps.length) return null;
  const row = (step) =>
    h(
      "li",
      {},
      badge(step.state),
      step.path.length > 0 && button(step.node, () => choose(step.path), { class: "link" }),
      reason(step),
      remedy(feed, step),
    );
  const more =
    steps.length > LISTED && h("li", {}, h("small", {}, `and ${count(steps.length - LISTED, "more step")}`));
  return h("ul", { class: "card waits", "aria-label": "Waiting for" }, steps.slice(0, LISTED).map(row), more);
}

export function reason(step) {
  const timed = step.deadline && step.state !== "sleeping";
  const attempt = step.state === "held" && `Attempt ${step.attempt}: `;
  return h("span", { class: "why" }, attempt, step.why, timed && [", until ", time(step.deadline)]);
}

export function remedy(feed, step) {
  if (step.child) return runLink(step.child, "Open the child run");
  if (step.state === "approval")
    return h("a", { href: address("approvals"), "data-key": "vote" }, "Go to my approvals");
  return incidentButtons(feed.id, step, () => feed.refresh());
}
