// One published workflow: its versions, the graph of one of them, and a form that starts the latest.

import { actionForm, newKey } from "../actions.js";
import * as api from "../api.js";
import { fill, h } from "../dom.js";
import { moment } from "../format.js";
import { Draft } from "../forms/drafts.js";
import { schemaForm } from "../forms/schema_form.js";
import { poll } from "../polling.js";
import { address, runAddress, workflowAddress } from "../routes.js";
import { GraphView } from "../run/graph.js";
import { facts, field } from "../widgets.js";

export function workflowScreen({ query: { name, version }, signal }) {
  const [notice, body] = [h("div", {}), h("div", { class: "workflow" })];
  poll(signal, notice, async () => {
    const versions = await versionsOf(name, signal);
    const shown = versions.find((each) => String(each.version) === version) ?? versions[0];
    const graph = await api.get("/v1/workflows/graph", { name, version: version ?? shown.version }, signal);
    const chosen = h("div", { class: "chosen" });
    const view = new GraphView(unrun(name, graph), choose, signal);
    function choose(path) {
      view.update(path);
      const node = unrun(name, graph).nodeAt(path);
      fill(
        chosen,
        h("strong", {}, node.id),
        ` ${node.type}. ${node.description ?? ""}`,
        node.body && opener(path),
      );
    }
    function opener(path) {
      function onclick() {
        view.enter(path);
        view.update(path);
      }
      return h("button", { class: "link", onclick }, "Open its body");
    }
    fill(
      body,
      h("div", { class: "stack" }, about(shown), starter(shown, versions[0]), history(versions, shown)),
      h("section", { class: "stage" }, view.element, chosen),
    );
    view.update(null);
    return false;
  });
  const runs = h("a", { class: "button", href: address("runs", { workflow: name }) }, "Its runs");
  return [
    h("div", { class: "heading" }, h("h1", {}, name), h("div", { class: "buttons" }, runs)),
    notice,
    body,
  ];
}

function versionsOf(name, signal) {
  return api.get("/v1/workflows/versions", { name }, signal);
}

/** What a graph asks of a run's feed, for a document that is no run. Its nodes have no state. */
function unrun(workflow, graph) {
  const nodeIn = (within, [id]) => within?.nodes.find((node) => node.id === id);
  const graphAt = (scope) => scope.reduce((within, part) => nodeIn(within, part)?.body, graph);
  return {
    run: { workflow },
    history: { passes: () => [] },
    state: () => "",
    graphAt,
    nodeAt: (path) => nodeIn(graphAt(path.slice(0, -1)), path.at(-1)),
  };
}

function about({ description, version, digest }) {
  const pairs = [
    ["Version", String(version)],
    ["Digest", h("code", { title: digest }, digest.slice(0, 12))],
  ];
  return h(
    "section",
    { class: "card stack" },
    description && h("p", { class: "prose" }, description),
    facts(pairs, "strip"),
  );
}

function history(versions, shown) {
  const item = ({ name, version, published }, at) => {
    const href = workflowAddress(name, at > 0 && version);
    const link = h("a", { href, "aria-current": version === shown.version && "page" }, `Version ${version}`);
    return h(
      "li",
      {},
      link,
      at === 0 && h("span", { class: "chip" }, "latest"),
      " ",
      h("small", {}, moment(published)),
    );
  };
  const list = h("ul", { class: "versions" }, versions.map(item));
  return h("section", { class: "card stack", "aria-label": "Versions" }, h("h2", {}, "Versions"), list);
}

function starter(shown, latest) {
  if (shown !== latest) {
    const link = h("a", { href: workflowAddress(latest.name) }, `version ${latest.version}`);
    return h(
      "p",
      { class: "notice", "data-tone": "wait" },
      "This is an earlier version. New runs follow ",
      link,
      ".",
    );
  }
  if (!api.may("drive")) return null;
  const { name, digest, inputs } = latest;
  // A draft knows a choice by its position, so it is of one schema.
  const draft = new Draft("start", name, inputs);
  const form = schemaForm(inputs ?? {}, "Input", draft);
  const label = draft.bind("label", h("input", { maxlength: 255 }), "");
  async function start(input) {
    if ((await versionsOf(name))[0].digest !== digest) {
      throw new Error("nothing was started: a new version has been published. Reload the page to see it");
    }
    // The same answers keep their key, so pressing again after a lost reply gives the same run.
    const asked = { workflow: name, input, label: label.value.trim() || null };
    const [sent, key] = draft.get("sent") ?? [];
    draft.set("sent", [JSON.stringify(asked), sent === JSON.stringify(asked) ? key : newKey()]);
    const run = await api.post("/v1/runs", { ...asked, key: draft.get("sent")[1] });
    draft.discard();
    location.hash = runAddress(run.id);
  }
  const controls = [form.element, field("Label", label, "To find the run by.")];
  const element = actionForm(controls, h("button", { class: "primary" }, "Start"), () => form.submit(start));
  element.noValidate = true;
  return h(
    "section",
    { class: "card stack", "aria-label": "Start a run" },
    h("h2", {}, "Start a run"),
    element,
  );
}
