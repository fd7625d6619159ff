// The published workflows.

import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { poll } from "../polling.js";
import { workflowAddress } from "../routes.js";
import { empty, table, time } from "../widgets.js";

export function workflowsScreen({ signal }) {
  const [notice, list] = [h("div", {}), h("div", {})];
  poll(signal, notice, async () => {
    const load = (all) => api.get("/v1/workflows", { all }, signal);
    const [published, runnable] = await Promise.all([load(true), load(false)]);
    const names = new Set(runnable.map((each) => each.name));
    const rows = () => published.map((each) => row(each, names.has(each.name)));
    redraw(list, [published, [...names]], () =>
      published.length
        ? table(["Workflow", "Version", "Published", "About"], rows())
        : empty("No workflow is published."),
    );
  });
  return [h("h1", {}, "Workflows"), notice, list];
}

function row({ name, version, published, description }, runnable) {
  const href = workflowAddress(name);
  return [
    [
      h("a", { href, "data-key": href }, h("strong", {}, name)),
      !runnable && h("span", { class: "chip" }, "no live cell can run it"),
    ],
    String(version),
    time(new Date(published).toJSON()),
    description,
  ];
}
