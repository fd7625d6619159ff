// One step, or the run itself: its attempts, inputs and outputs, and what lies inside it.

import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { asText, clock, count, pathText } from "../format.js";
import { latest } from "../polling.js";
import { badge, button, code, runLink } from "../widgets.js";
import { Conversation } from "./conversation.js";
import { gravity, keyOf, stateOf } from "./history.js";
import { Logs } from "./logs.js";
import { ladder } from "./placement.js";
import { rerunButton } from "./rerun.js";
import { stepHistory } from "./step_history.js";
import { reason } from "./waits.js";

const LISTED_INNER = 50;

export class Panel {
  #feed;
  #choose;
  #enter;
  #path;
  #payloads = new Map();
  #load;
  #conversation;
  #logs;
  #head = h("div", { class: "stack" });
  #notice = h("div", {});
  #progress = h("div", {});
  #history = h("div", { class: "stack" });
  #inner = h("div", { class: "stack" });
  #edges = h("div", { class: "stack" });
  #ladder = h("div", {});

  constructor(feed, choose, enter, signal) {
    this.#feed = feed;
    this.#choose = choose;
    this.#enter = enter;
    this.#load = latest(signal, this.#notice);
    this.#conversation = new Conversation(feed, choose, signal);
    this.#logs = new Logs(feed, signal);
    this.element = h("aside", { class: "panel stack", "aria-label": "Details", tabindex: -1 }, [
      this.#head,
      this.#notice,
      this.#progress,
      this.#logs.element,
      this.#conversation.element,
      this.#history,
      this.#inner,
      this.#edges,
      this.#ladder,
    ]);
  }

  update(path) {
    const feed = this.#feed;
    if (keyOf(path) !== keyOf(this.#path)) this.element.scrollTop = 0;
    this.#path = path;
    const step = path && feed.history.step(path);
    const node = path && feed.nodeAt(path);
    const entries = path ? (step?.entries ?? []) : feed.history.own;
    const inner = step && innerStates(feed, step);
    const { heartbeat, ...standing } = (path && feed.standing(path)) ?? {};
    redraw(this.#head, [path, path && feed.state(path), standing, feed.rerunPoint], () =>
      path ? this.#heading(path, node, step) : runHeading(),
    );
    redraw(this.#progress, [heartbeat], () => heartbeat && progress(heartbeat));
    const ranOnCell = step?.attempts.some(({ placed }) => placed?.lease !== undefined);
    this.#logs.update(ranOnCell ? pathText(path) : null);
    this.#conversation.update(step);
    redraw(this.#history, [path, entries.length, [...this.#payloads.keys()]], () =>
      stepHistory(entries, this.#payloads),
    );
    redraw(this.#inner, [inner, step?.inner.length], () => inner?.length > 0 && this.#inside(inner, step));
    redraw(this.#edges, path, () => node && this.#neighbours(path));
    redraw(this.#ladder, [node?.address], () => node && api.may("admin") && ladder(feed.id, node));
    this.#load([path, entries.length], (signal) => entries.length && this.#loadPayloads(path, signal));
  }

  #heading(path, node, step) {
    const feed = this.#feed;
    const standing = feed.standing(path);
    const child = step?.entries.findLast((entry) => entry.kind === "child")?.detail;
    const close = button("×", () => this.#choose(null), { class: "close", "aria-label": "Close the step" });
    return [
      h("div", { class: "heading" }, h("h2", {}, pathText(path)), close),
      h("div", { class: "buttons" }, badge(feed.state(path)), node && h("small", {}, node.type)),
      node?.description && h("small", {}, node.description),
      standing && standing.state !== "running" && h("p", {}, reason(standing)),
      h(
        "div",
        { class: "buttons" },
        node?.body && button("Open its body", () => this.#enter(path)),
        child && !child.remote && runLink(child.run, "Open the child run"),
        node && rerunButton(feed, pathText(path)),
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

  async #loadPayloads(path, signal) {
    const asked = { node: pathText(path ?? []) };
    const found = await api.get(api.ofRun(this.#feed.id, "payloads"), asked, signal);
    this.#payloads = new Map(found.map((payload) => [payload.seq, payload]));
    this.update(this.#path);
  }
}

/** Those that most need a look come first, so that none of them is left off. */
function innerStates(feed, step) {
  const ranked = step.inner.map((each) => [each.path, gravity(stateOf(each))]).sort((a, b) => b[1] - a[1]);
  return ranked.slice(0, LISTED_INNER).map(([path]) => [path, feed.state(path)]);
}

function progress({ time: when, attempt, details }) {
  return h(
    "section",
    { class: "stack", "aria-label": "Progress" },
    h("h3", {}, "Progress", h("small", {}, `of attempt ${attempt}, at ${clock(when)}`)),
    details !== null && code(asText(details)),
  );
}

function runHeading() {
  return [h("h2", {}, "The run"), h("small", {}, "Choose a step to see its attempts, input and output.")];
}
