// What a run is, and what can be done to it.

import { ask } from "../actions.js";
import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { count, duration, usageText } from "../format.js";
import { migrateRun } from "../migration.js";
import { badge, button, facts, note, runLink, statusOf, time, toast } from "../widgets.js";
import { rerunButton } from "./rerun.js";
import { Verdict } from "./verdict.js";

export class Header {
  #feed;
  #summary = h("div", { class: "stack" }, h("h1", {}, "Run"));
  #verdict;

  constructor(feed) {
    this.#feed = feed;
    this.#verdict = new Verdict(feed);
    this.element = h("div", { class: "run-header", tabindex: -1 }, this.#summary, this.#verdict.element);
  }

  update() {
    const { run, history, rerunPoint, undoneBy } = this.#feed;
    const coordinator = history.claims.at(-1)?.cell;
    document.title = `${run.workflow}, ${statusOf(run)} · cellmesh`;
    const shown = [{ ...run, steps: null, output: null }, rerunPoint, undoneBy, coordinator, history.paused];
    this.#verdict.update();
    redraw(this.#summary, shown, () => [
      h("div", { class: "heading" }, h("h1", {}, run.workflow), badge(statusOf(run)), this.#buttons(run)),
      about(run, coordinator, history),
      run.ending && ending(run),
      run.mock && note("wait", "This run is a test: it has mocks or a moved clock."),
      run.withheld && note("wait", `Payloads are withheld: ${run.withheld}.`),
      run.undelivered && note("wait", `A notice to its caller was given up: ${run.undelivered}`),
      run.error && note("bad", run.error),
      wayOn(this.#feed),
      run.tolerated_count > 0 && tolerated(run),
    ]);
  }

  #buttons(run) {
    const feed = this.#feed;
    const goesOn = !run.ended && run.ending !== "completed";
    // A cancel changes nothing for a run that is ending, except that it ends a pause.
    const cancellable = !run.ended && (!run.ending || feed.history.paused);
    return h(
      "div",
      { class: "buttons" },
      !run.ended && api.may("admin") && this.#switch(run),
      goesOn && api.may("admin") && !run.withheld && button("Migrate", () => migrateRun(run, feed.refresh)),
      cancellable && api.may("drive") && button("Cancel", () => this.#cancel(), { class: "danger" }),
      rerunButton(feed, null),
      !run.withheld && button("Verify", () => this.#verdict.ask()),
    );
  }

  #switch(run) {
    // A run that was restored from a backup, or that no cell can load, is held with an error.
    if (run.status === "held" && run.error) return button("Release", () => this.#release());
    // An incident hides a pause.
    const paused = run.status === "paused" || (run.status === "held" && this.#feed.history.paused);
    const [action, verb] = paused ? ["resume", "Resume"] : ["pause", "Pause"];
    const change = () => this.#post(action).catch((error) => toast(`Could not ${action}: ${error.message}`));
    return button(verb, change, { "data-key": "pause" });
  }

  #release() {
    ask({
      title: "Release this run?",
      text: "Steps that its journal lacks run again, even if they have happened. Its children are released too.",
      verb: "Release the run",
      danger: true,
      act: () => this.#post("resume", { keep_paused: true }),
    });
  }

  #cancel() {
    ask({
      title: "Cancel this run?",
      text: "Its steps and children are stopped, and its compensations run. This cannot be undone.",
      verb: "Cancel the run",
      danger: true,
      act: () => this.#post("cancel"),
    });
  }

  async #post(action, body) {
    await api.post(api.ofRun(this.#feed.id, action), body);
    this.#feed.refresh();
  }
}

function about(run, coordinator, history) {
  const parentStep = history.entries[0]?.detail?.parent?.path;
  const attributes = Object.entries(run.attributes).map((pair) => pair.join("="));
  const pairs = [
    ["Run", h("code", {}, run.id)],
    ["Label", run.label],
    ["Correlation", run.correlation],
    ["Attributes", attributes.join(", ")],
    ["Started", time(run.started)],
    ["Took", run.ended && duration(new Date(run.ended) - new Date(run.started))],
    ["Models", usageText(Object.values(run.usage))],
    ["Initiator", run.initiator],
    ["Rerun by", run.rerun_by.join(", ")],
    ["Caller", run.caller],
    ["Last coordinator", coordinator],
    ["Parent", run.parent && runLink(run.parent, undefined, { step: parentStep })],
    ["Rerun of", run.rerun_of && runLink(run.rerun_of)],
  ];
  return facts(pairs, "strip");
}

function ending({ ending: status }) {
  const doing = status === "completed" ? "its last steps run" : "it stops its steps and undoes what it did";
  return note("wait", `This run will end as ${status}. Until then ${doing}.`);
}

/** What has been done about a run that has ended, or else what can be. */
function wayOn({ run, history, rerunPoint: point, undoneBy }) {
  const reruns = [...new Set([...run.reruns, point?.latest ?? []].flat())];
  const step = history.entries[0]?.detail?.parent?.path;
  const parent = run.parent && run.ended && run.status !== "completed";
  return [
    reruns.length > 0 &&
      note(
        "busy",
        "This was rerun as",
        reruns.map((id) => [" ", runLink(id)]),
      ),
    parent &&
      note("busy", "Its parent decides what follows: ", runLink(run.parent, "open its step there", { step })),
    undoneBy &&
      note(
        "wait",
        "Any compensations of these steps are run by ",
        runLink(undoneBy),
        ", which did not complete.",
      ),
    point?.refusal && !run.mock && h("small", {}, `It cannot be rerun: ${point.refusal}.`),
  ];
}

function tolerated({ tolerated: listed, tolerated_count: total }) {
  const lines = listed.map(({ node, error }) => `${node}: ${error}`);
  if (total > listed.length) lines.push(`and ${count(total - listed.length, "more failure")}`);
  return note("wait", [`The run went on from ${count(total, "failure")}:`, ...lines].join("\n"));
}
