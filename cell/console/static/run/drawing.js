// One graph as SVG: measured here, laid out by a worker, and then only painted with the states of its steps.

import { svg } from "../dom.js";
import { words } from "../format.js";
import { tone } from "../widgets.js";

const HEIGHT = 46;
const LEAST_WIDTH = 96;
const ARROW = 7;
const PADDING = 12;
const LONGEST_NAME = 30;
const LONGEST_LABEL = 20;

const [NAME_RULER, SMALL_RULER] = ["600 13px", "11px"].map((font) =>
  Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: `${font} system-ui, sans-serif` }),
);
const workerAddress = () => new URL("layout.js", import.meta.url).href;
const policy = globalThis.trustedTypes?.createPolicy("layout", { createScriptURL: workerAddress });

/** Left to right, or `down` a narrow screen. Never settles once `signal` has aborted. */
export function layOut(graph, down, signal) {
  const position = new Map(graph.nodes.map((node, at) => [node.id, at]));
  const nodes = graph.nodes.map((node) => {
    const name = measure(shorten(node.id, LONGEST_NAME), NAME_RULER);
    const widest = Math.max(name, measure(`${node.type} · not undone`, SMALL_RULER));
    return { width: Math.max(widest + 2 * PADDING, LEAST_WIDTH), height: HEIGHT };
  });
  const edges = graph.edges.map((edge) => ({
    source: position.get(edge.source),
    target: position.get(edge.target),
    ...(label(edge) && {
      width: measure(shorten(label(edge), LONGEST_LABEL), SMALL_RULER),
      height: 14,
      labelpos: "c",
    }),
  }));
  const worker = new Worker(policy?.createScriptURL("") ?? workerAddress(), { type: "module" });
  signal.addEventListener("abort", () => worker.terminate());
  worker.postMessage({ nodes, edges, down });
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => resolve(data);
    worker.onerror = (event) => {
      event.preventDefault();
      reject(new Error("the graph could not be laid out, but the timeline and the journal show every step"));
    };
  }).finally(() => worker.terminate());
}

export class Drawing {
  /** For each node, `node`, `element` and its place. */
  boxes;
  #edges;
  #lit = svg("g", { class: "edges lit" });
  #chosen = null;

  constructor(graph, placed) {
    this.placed = placed;
    this.boxes = graph.nodes.map((node, at) => box(node, placed.nodes[at]));
    this.#edges = placed.edges.map((edge, at) => ({
      ...edge,
      text: label(graph.edges[at]),
      ends: [this.boxes[edge.source], this.boxes[edge.target]],
    }));
    // Across folded ranks, every edge at once would be a grey wash.
    const all = placed.folded ? [] : this.#edges.map((edge) => this.#line(edge));
    const nodes = svg(
      "g",
      {},
      this.boxes.map((each) => each.element),
    );
    this.element = svg("g", {}, svg("g", { class: "edges" }, all), nodes, this.#lit);
  }

  /** The state is empty for a node that is of no run. */
  paint(stateOf) {
    for (const each of this.boxes) {
      const state = stateOf(each.node);
      if (state === each.state) continue;
      each.state = state;
      each.element.dataset.tone = tone(state);
      each.element.dataset.state = state;
      each.element.ariaLabel = [each.node.id, words(state)].filter(Boolean).join(", ");
      each.caption.textContent = [each.node.type, words(state)].filter(Boolean).join(" · ");
    }
  }

  /** A browser lays all text out again at each zoom, which for thousands of nodes is a stutter. */
  showText(readable) {
    for (const each of this.boxes) each.element.classList.toggle("readable", readable(each));
  }

  choose(chosen) {
    if (chosen === this.#chosen) return;
    this.#chosen?.element.removeAttribute("aria-current");
    chosen?.element.setAttribute("aria-current", "true");
    this.#chosen = chosen;
    const touching = this.#edges.filter((edge) => edge.ends.includes(chosen));
    this.#lit.replaceChildren(...touching.map((edge) => this.#line(edge)));
  }

  /** The nearest box in a direction. One that is straight ahead beats a nearer one off to the side. */
  beside(from, [right, down]) {
    let [best, least] = [from, Infinity];
    for (const each of this.boxes) {
      const [x, y] = [each.x - from.x, each.y - from.y];
      const ahead = x * right + y * down;
      const cost = ahead + 3 * Math.abs(x * down + y * right);
      if (ahead > 1 && cost < least) [best, least] = [each, cost];
    }
    return best;
  }

  #line({ ends: [source, target], points, text, x, y }) {
    const { folded, down } = this.placed;
    // Points are [along the flow, across it], whichever way the graph runs.
    const turned = (point) => (down ? [point.y, point.x] : [point.x, point.y]);
    const written = (...all) => all.map((point) => (down ? point.toReversed() : point)).join(" ");
    const side = (box, sign) => [
      turned(box)[0] + (sign * (down ? box.height : box.width)) / 2,
      turned(box)[1],
    ];
    const [tip, level] = side(target, -1);
    const stops = [side(source, 1), ...(folded ? [] : points.slice(1, -1).map(turned)), [tip - ARROW, level]];
    const curves = stops.slice(1).map((to, at) => {
      const middle = (stops[at][0] + to[0]) / 2;
      return `C${written([middle, stops[at][1]], [middle, to[1]], to)}`;
    });
    return svg(
      "g",
      {},
      svg("path", { d: `M${written(stops[0])}${curves.join("")}` }),
      svg("polygon", { points: written([tip, level], [tip - ARROW, level - 4], [tip - ARROW, level + 4]) }),
      text && !folded && svg("text", { x, y: y + 4 }, shorten(text, LONGEST_LABEL), svg("title", {}, text)),
    );
  }
}

function box(node, place) {
  const { x, y, width, height } = place;
  const caption = svg("text", { class: "caption", x: PADDING, y: 35 });
  const element = svg(
    "g",
    {
      class: "node",
      role: "button",
      tabindex: -1,
      transform: `translate(${x - width / 2} ${y - height / 2})`,
    },
    svg("title", {}, node.id),
    node.body && svg("rect", { x: 4, y: 4, width, height, rx: 7 }),
    svg("rect", { width, height, rx: 7 }),
    svg("text", { x: PADDING, y: 19 }, shorten(node.id, LONGEST_NAME)),
    caption,
  );
  return { ...place, node, element, caption, state: null };
}

function label(edge) {
  return [edge.case, edge.when && `when ${edge.when}`].filter(Boolean).join(", ");
}

/** The middle goes, since generated names differ at their ends. */
function shorten(text, most) {
  const letters = [...text];
  return letters.length <= most
    ? text
    : `${letters.slice(0, most / 2).join("")}…${letters.slice(1 - most / 2).join("")}`;
}

function measure(text, ruler) {
  return Math.ceil(ruler.measureText(text).width);
}
