// What a run is, and what can be done to it.

import { ask } from "../actions.js";
import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { count, duration } from "../format.js";
import { runAddress } from "../routes.js";
import { badge, button, facts, runLink, time, toast } from "../widgets.js";
import { showVerdict } from "./verdict.js";

export class Header {
  #feed;
  #summary = h("div", { class: "stack" }, h("h1", {}, "Run"));
  #verdict = h("div", { "aria-live": "polite" });
  element = h("div", { class: "run-header" }, this.#summary, this.#verdict);

  constructor(feed) {
    this.#feed = feed;
  }

  update() {
    const { run, history } = this.#feed;
    const coordinator = history.claims.at(-1)?.cell;
    document.title = `${run.workflow}, ${run.status} · cellmesh`;
    const shown = [run.status, run.error, run.reruns, run.tolerated_count, coordinator, history.paused];
    redraw(this.#summary, shown, () => [
      h("div", { class: "heading" }, h("h1", {}, run.workflow), badge(run.status), this.#buttons(run)),
      about(run, coordinator),
      run.mock && notice("wait", "This run is a test: it has mocks or a moved clock."),
      run.withheld && notice("wait", `Payloads are withheld: ${run.withheld}.`),
      run.undelivered && notice("wait", `A notice to its caller was given up: ${run.undelivered}`),
      run.error && notice("bad", run.error),
      run.tolerated_count > 0 && tolerated(run),
    ]);
  }

  #buttons(run) {
    return h(
      "div",
      { class: "buttons" },
      !run.ended && api.may("admin") && this.#switch(run),
      !run.ended && api.may("drive") && button("Cancel", () => this.#cancel(), { class: "danger" }),
      rerunButton(run, null),
      !run.withheld && button("Verify", () => showVerdict(this.#verdict, run.id)),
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
      text: "Steps that its journal lacks run again, even if they have happened. Held children stay held.",
      verb: "Release the run",
      danger: true,
      act: () => this.#post("resume"),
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

  async #post(action) {
    await api.post(api.ofRun(this.#feed.id, action));
    this.#feed.refresh();
  }
}

export function rerunButton(run, node) {
  if (!run.ended || run.parent || run.mock || run.withheld) return null;
  if (!api.may("admin") || !api.may("drive")) return null;
  const again = run.reruns.length > 0;
  const anew =
    node === null ? "What did not complete runs again" : "This node and all that follows it run again";
  function open() {
    // The key makes a second press, after an answer that was lost, give the same run.
    const key = `rerun-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
    ask({
      title: node === null ? "Rerun" : `Rerun from ${node}`,
      text: `A new run reuses the results that still stand. ${anew}, and every approval is asked for anew.`,
      controls:
        again &&
        notice("bad", `This run was rerun already, as ${run.reruns[0]}. What that did will be done again.`),
      verb: again ? "Rerun a second time" : "Start the rerun",
      danger: again,
      async act() {
        location.hash = runAddress((await api.post(api.ofRun(run.id, "rerun"), { node, key, again })).id);
      },
    });
  }
  return button(node === null ? "Rerun" : "Rerun from here", open);
}

function about(run, coordinator) {
  const pairs = [
    ["Run", h("code", {}, run.id)],
    ["Label", run.label],
    ["Correlation", run.correlation],
    ["Started", time(run.started)],
    ["Took", run.ended && duration(new Date(run.ended) - new Date(run.started))],
    ["Initiator", run.initiator],
    ["Rerun by", run.rerun_by.join(", ")],
    ["Caller", run.caller],
    ["Last coordinator", coordinator],
    ["Parent", run.parent && runLink(run.parent)],
    ["Rerun of", run.rerun_of && runLink(run.rerun_of)],
    ["Reruns", run.reruns.length > 0 && run.reruns.map((id) => [runLink(id), " "])],
  ];
  return facts(pairs, "strip");
}

function tolerated({ tolerated: listed, tolerated_count: total }) {
  const lines = listed.map(({ node, error }) => `${node}: ${error}`);
  if (total > listed.length) lines.push(`and ${count(total - listed.length, "more failure")}`);
  return notice("wait", [`The run went on from ${count(total, "failure")}:`, ...lines].join("\n"));
}

function notice(tone, text) {
  return h("p", { class: "notice", "data-tone": tone }, text);
}
