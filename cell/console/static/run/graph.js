// The run as a graph: its top level, or one pass of a body.

import { fill, h, redraw, svg } from "../dom.js";
import { count, pathText, words } from "../format.js";
import { button, empty, problem, tone } from "../widgets.js";
import { Drawing, layOut } from "./drawing.js";
import { gravest, gravity, keyOf, withIndex } from "./history.js";
import { DIRECTIONS, Viewport, ZOOM_STEP } from "./viewport.js";

const NARROW_PIXELS = 560;
const KEYS = "Arrows move, Enter opens, Shift+arrows pan, + − 0 zoom";

export class GraphView {
  #feed;
  #choose;
  #signal;
  /** The path of the pass that is shown. It has no index where a body has not begun, or has no passes. */
  #scope = [];
  #step = null;
  #graph = null;
  #drawing = null;
  #drawings = new Map();
  /** The one box that Tab stops at. */
  #stop = null;
  #scene = svg("g", {});
  #cover = h("div", { class: "cover" });
  #frame = h(
    "div",
    { class: "canvas" },
    svg("svg", { role: "group", "aria-label": "Graph" }, this.#scene),
    this.#cover,
  );
  #viewport = new Viewport(this.#frame, this.#scene, (readable) => this.#drawing?.showText(readable));
  #trail = h("nav", { class: "trail", "aria-label": "Bodies" });
  #matches = h("small", { role: "status" });
  #legend = h("div", { class: "legend" });

  constructor(feed, choose, signal) {
    this.#feed = feed;
    this.#choose = choose;
    this.#signal = signal;
    this.#frame.addEventListener("click", (event) => this.#open(this.#boxOf(event)));
    this.#frame.addEventListener("dblclick", (event) => this.#descend(this.#boxOf(event)));
    this.#frame.addEventListener("keydown", (event) => this.#key(event));
    this.element = h("div", { class: "view", tabindex: -1 }, this.#toolbar(), this.#frame, this.#legend);
  }

  /** From the next update on, show the body of the step at this path, in the pass that most needs a look. */
  enter(path) {
    this.#scope = path;
  }

  update(step) {
    const moved = keyOf(step) !== keyOf(this.#step);
    this.#step = step;
    if (moved && step && this.#feed.nodeAt(step)) this.#scope = step.slice(0, -1);
    const open = this.#scope.findIndex(([, index], depth) => index === null && this.#passes(depth).length);
    if (open >= 0) return this.#showPass(open, gravest(this.#passes(open)).number);
    const graph = this.#feed.graphAt(this.#scope);
    if (!graph) {
      const { run, graphProblem } = this.#feed;
      const withheld = "The graph, the timeline and the journal are withheld here.";
      return redraw(this.#cover, null, () => (run.withheld ? empty(withheld) : problem(graphProblem)));
    }
    redraw(this.#trail, [this.#scope, this.#passes()], () => this.#crumbs());
    if (graph !== this.#graph) this.#draw(graph);
    else if (this.#drawing) this.#paint(moved);
  }

  /** A step that was chosen in the old pass gives way to its counterpart in the new one. */
  #showPass(depth, index) {
    const [old, step] = [this.#scope.slice(0, depth + 1), this.#step];
    const moved = (path) => path.with(depth, [path[depth][0], index]);
    this.#scope = moved(this.#scope);
    if (!(step?.length > old.length && keyOf(step.slice(0, old.length)) === keyOf(old))) this.update(step);
    else if (step.length > this.#scope.length + 1)
      this.#choose(this.#pathOf({ id: step[depth + 1][0] }), false);
    else this.#choose(moved(step), false);
  }

  async #draw(graph) {
    [this.#graph, this.#drawing] = [graph, null];
    fill(this.#scene);
    fill(this.#cover, empty(`Laying out ${count(graph.nodes.length, "node")}…`));
    if (!this.#drawings.has(graph)) {
      const placing = layOut(graph, this.#frame.clientWidth < NARROW_PIXELS, this.#signal);
      this.#drawings.set(
        graph,
        placing.then((placed) => new Drawing(graph, placed)),
      );
    }
    const drawing = await this.#drawings.get(graph).catch((error) => error);
    if (graph !== this.#graph) return;
    if (drawing instanceof Error) return fill(this.#cover, problem(drawing));
    this.#drawing = drawing;
    fill(this.#cover);
    this.#viewport.fit(drawing.placed);
    this.#stopAt(drawing.boxes[0]);
    this.#paint(drawing.placed.folded);
    fill(this.#scene, drawing.element);
    if (document.activeElement === this.element) this.#stop.element.focus({ preventScroll: true });
  }

  #paint(reveal) {
    const drawing = this.#drawing;
    drawing.paint((node) => this.#feed.state(this.#pathOf(node)));
    const here = this.#step && keyOf(this.#step.slice(0, -1)) === keyOf(this.#scope);
    const chosen = (here && drawing.boxes.find((box) => box.node.id === this.#step.at(-1)[0])) || null;
    drawing.choose(chosen);
    if (chosen && reveal) this.#goTo(chosen);
    const stated = drawing.boxes.filter((box) => box.state);
    const tally = [...Map.groupBy(stated, (box) => box.state)].map(([state, all]) => [state, all.length]);
    const hint = drawing.placed.folded ? "Wide ranks are folded: choose a node to see its edges" : KEYS;
    redraw(this.#legend, [tally, hint], () => [
      tally.map(([state, number]) =>
        button(`${number.toLocaleString()} ${words(state)}`, () => this.#next((box) => box.state === state), {
          class: "badge",
          title: "Go to the next one",
          "data-tone": tone(state),
          "data-key": state,
        }),
      ),
      h("small", { class: "keys" }, hint),
      h("small", { class: "fingers" }, "Two fingers move and zoom"),
    ]);
  }

  #toolbar() {
    const input = h("input", { type: "search", placeholder: "Find a node", "aria-label": "Find a node" });
    const onsubmit = (event) => {
      event.preventDefault();
      const wanted = input.value.trim().toLowerCase();
      this.#next((box) => box.node.id.toLowerCase().includes(wanted));
    };
    return h(
      "div",
      { class: "toolbar" },
      this.#trail,
      h("form", { role: "search", onsubmit }, this.#matches, input),
      button("−", () => this.#viewport.zoomBy(1 / ZOOM_STEP), { "aria-label": "Zoom out" }),
      button("+", () => this.#viewport.zoomBy(ZOOM_STEP), { "aria-label": "Zoom in" }),
      button("Fit", () => this.#viewport.fit()),
    );
  }

  #crumbs() {
    const scope = this.#scope;
    if (!scope.length) return null;
    const show = (path) => {
      this.enter(path);
      this.update(this.#step);
    };
    const crumb = (label, depth) => [
      button(label, () => show(scope.slice(0, depth)), { class: "link" }),
      "›",
    ];
    const [id, index] = scope.at(-1);
    const option = ({ number, state }) =>
      h(
        "option",
        { value: number, selected: number === index },
        number,
        gravity(state) > 0 && `: ${words(state)}`,
      );
    const options = this.#passes().map(option);
    const onchange = ({ target }) => this.#showPass(scope.length - 1, Number(target.value));
    return [
      crumb(this.#feed.run.workflow, 0),
      scope.slice(0, -1).map((part, at) => crumb(pathText([part]), at + 1)),
      h("strong", {}, id),
      options.length > 0 &&
        h("select", { "aria-label": "Pass or item", "data-key": "pass", onchange }, options),
    ];
  }

  #passes(depth = this.#scope.length - 1) {
    return depth < 0 ? [] : this.#feed.history.passes(withIndex(this.#scope.slice(0, depth + 1), null));
  }

  /** Choose the first box that fits after the one that Tab stops at, going round. */
  #next(fits) {
    if (!this.#drawing) return;
    const found = this.#drawing.boxes.filter(fits);
    const chosen = this.#stop.element.hasAttribute("aria-current");
    const at = chosen ? (found.indexOf(this.#stop) + 1) % found.length : 0;
    this.#matches.textContent = found.length ? `${at + 1} of ${found.length.toLocaleString()}` : "No match";
    if (!found.length) return;
    this.#open(found[at]);
    this.#goTo(found[at]);
  }

  #key(event) {
    const box = this.#boxOf(event);
    if (!box || event.shiftKey || event.altKey || event.ctrlKey || event.metaKey) return;
    if (DIRECTIONS.has(event.key)) {
      this.#goTo(this.#drawing.beside(box, DIRECTIONS.get(event.key)));
      this.#stop.element.focus({ preventScroll: true });
    } else if (event.key === "Enter" || event.key === " ") this.#open(box);
    else return;
    event.preventDefault();
  }

  #open(box) {
    if (box) this.#choose(this.#pathOf(box.node));
  }

  #descend(box) {
    if (!box?.node.body) return;
    this.enter(this.#pathOf(box.node));
    this.update(this.#step);
  }

  #goTo(box) {
    this.#stopAt(box);
    this.#viewport.reveal(box);
  }

  #stopAt(box) {
    this.#stop?.element.setAttribute("tabindex", -1);
    this.#stop = box;
    box.element.setAttribute("tabindex", 0);
  }

  #boxOf({ target }) {
    const element = target.closest(".node");
    return element && this.#drawing?.boxes.find((box) => box.element === element);
  }

  #pathOf(node) {
    return [...this.#scope, [node.id, null]];
  }
}
