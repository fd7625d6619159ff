// One step, or the run itself: its attempts, inputs and outputs, and what lies inside it.

import * as api from "../api.js";
import { fill, h, redraw } from "../dom.js";
import { count, pathText } from "../format.js";
import { badge, button, problem, runLink } from "../widgets.js";
import { rerunButton } from "./header.js";
import { keyOf, withIndex } from "./history.js";
import { ladder } from "./placement.js";
import { stepHistory } from "./step_history.js";
import { reason } from "./waits.js";

const LISTED_INNER = 50;

export class Panel {
  #feed;
  #choose;
  #enter;
  #path;
  #payloads = new Map();
  #asked = null;
  #request = new AbortController();
  #head = h("div", { class: "stack" });
  #notice = h("div", {});
  #history = h("div", { class: "stack" });
  #inner = h("div", { class: "stack" });
  #edges = h("div", { class: "stack" });
  #ladder = h("div", {});
  element = h("aside", { class: "panel stack", "aria-label": "Details" }, [
    this.#head,
    this.#notice,
    this.#history,
    this.#inner,
    this.#edges,
    this.#ladder,
  ]);

  constructor(feed, choose, enter) {
    this.#feed = feed;
    this.#choose = choose;
    this.#enter = enter;
  }

  update(path) {
    const feed = this.#feed;
    if (keyOf(path) !== keyOf(this.#path)) this.element.scrollTop = 0;
    this.#path = path;
    const step = path && feed.history.step(path);
    const node = path && feed.nodeAt(path);
    const entries = path ? (step?.entries ?? []) : feed.history.own;
    const inner = step?.inner.slice(0, LISTED_INNER).map((each) => [each.path, feed.state(each.path)]);
    const standing = path && [feed.state(path), feed.standing(path)];
    redraw(this.#head, [path, standing, feed.run.ended, feed.run.reruns], () =>
      path ? this.#heading(path, node, step) : runHeading(),
    );
    redraw(this.#history, [path, entries.length, [...this.#payloads.keys()]], () =>
      stepHistory(entries, this.#payloads),
    );
    redraw(this.#inner, [inner, step?.inner.length], () => inner?.length > 0 && this.#inside(inner, step));
    redraw(this.#edges, path, () => node && this.#neighbours(path));
    redraw(this.#ladder, [node?.address], () => node && api.may("admin") && ladder(feed.id, node));
    this.#loadPayloads(path, entries.length);
  }

  #heading(path, node, step) {
    const feed = this.#feed;
    const standing = feed.standing(path);
    const child = step?.entries.findLast((entry) => entry.kind === "child")?.detail;
    const enter = () => this.#enter(withIndex(path, feed.history.passes(path)[0] ?? 0));
    const close = button("×", () => this.#choose(null), { class: "close", "aria-label": "Close the step" });
    return [
      h("div", { class: "heading" }, h("h2", {}, pathText(path)), close),
      h("div", { class: "buttons" }, badge(feed.state(path)), node && h("small", {}, node.type)),
      node?.description && h("small", {}, node.description),
      standing && standing.state !== "running" && h("p", {}, reason(standing)),
      h(
        "div",
        { class: "buttons" },
        node?.body && button("Open its body", enter),
        child && !child.remote && runLink(child.run, "Open the child run"),
        node && rerunButton(feed.run, pathText(path)),
      ),
    ];
  }

  #inside(listed, step) {
    const row = ([path, state]) =>
      h(
        "li",
        {},
        button(pathText(path), () => this.#choose(path), { class: "link" }),
        badge(state),
      );
    const more = step.inner.length - listed.length;
    return [
      h("h3", {}, "Steps inside it"),
      h("ul", { class: "inner" }, listed.map(row)),
      more > 0 && h("small", {}, `and ${count(more, "more step")}, which the timeline and the journal list`),
    ];
  }

  /** The way along edges where they are out of sight: in a folded graph, or to a screen reader. */
  #neighbours(path) {
    const [scope, [id]] = [path.slice(0, -1), path.at(-1)];
    const { edges } = this.#feed.graphAt(scope);
    const link = (name) =>
      h(
        "li",
        {},
        button(name, () => this.#choose([...scope, [name, null]]), { class: "link" }),
      );
    const list = (title, near, far) => {
      const names = [...new Set(edges.filter((edge) => edge[near] === id).map((edge) => edge[far]))];
      const summary = h("summary", {}, `${title} ${count(names.length, "node")}`);
      return names.length > 0 && h("details", {}, summary, h("ul", { class: "inner" }, names.map(link)));
    };
    return [list("Follows", "target", "source"), list("Leads to", "source", "target")];
  }

  async #loadPayloads(path, length) {
    const asked = keyOf([path, length]);
    if (asked === this.#asked) return;
    this.#asked = asked;
    this.#request.abort();
    fill(this.#notice);
    if (this.#feed.run.withheld || !length) return;
    const { signal } = (this.#request = new AbortController());
    try {
      const found = await api.get(
        api.ofRun(this.#feed.id, "payloads"),
        { node: pathText(path ?? []) },
        signal,
      );
      this.#payloads = new Map(found.map((payload) => [payload.seq, payload]));
      this.update(this.#path);
    } catch (error) {
      if (!signal.aborted) fill(this.#notice, problem(error));
    }
  }
}

function runHeading() {
  return [h("h2", {}, "The run"), h("small", {}, "Choose a step to see its attempts, input and output.")];
}
