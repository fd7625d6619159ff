// All that is known of one run, kept up to date: its status, its graph and its journal.

import * as api from "../api.js";
import { poll } from "../polling.js";
import { History, keyOf } from "./history.js";

const REDRAW_MS = 200;
const PLAINER = new Map([
  ["approval", "waiting"],
  ["message", "waiting"],
  ["child", "running"],
]);

export class Feed {
  run = null;
  /** Null if this cell cannot give it, and then `graphProblem` says why. */
  graph = null;
  graphProblem = null;
  history = new History();
  #live = new Map();
  #stream = null;
  #timer = null;
  #signal;
  #changed;

  constructor(id, signal, notice, changed) {
    this.id = id;
    this.#signal = signal;
    this.#changed = changed;
    this.refresh = poll(signal, notice, () => this.#load());
    signal.addEventListener("abort", () => this.#hangUp());
    // A browser opens only six connections to a host, so a tab in the background gives its own up.
    document.addEventListener("visibilitychange", () => document.hidden && this.#hangUp(), { signal });
  }

  /** What the cell says of a step that is under way, unless the journal has since gone past it. */
  standing(path) {
    const key = keyOf(path);
    const { step, seen } = this.#live.get(key) ?? {};
    return seen === this.history.steps.get(key)?.entries.length ? step : undefined;
  }

  state(path) {
    const { state } = this.standing(path) ?? this.history.step(path) ?? {};
    return PLAINER.get(state) ?? state ?? (this.run.ended ? "not_run" : "pending");
  }

  waits() {
    // A run that is held as a whole waits for its release, whatever its steps say.
    if (this.run.status === "held" && this.run.error) return [];
    return this.run.steps.filter((step) => step.state !== "running" && this.standing(step.path));
  }

  /** The graph that holds the steps under a path, if there is one. */
  graphAt(scope) {
    return scope.reduce((graph, [id]) => graph?.nodes.find((node) => node.id === id)?.body, this.graph);
  }

  nodeAt(path) {
    return this.graphAt(path.slice(0, -1))?.nodes.find((node) => node.id === path.at(-1)[0]);
  }

  async #load() {
    const run = await this.#get("");
    const migrated = this.run && this.run.migrations !== run.migrations;
    if (migrated || (!this.graph && !this.graphProblem)) await this.#loadGraph();
    if (!run.withheld && (!this.run || (run.ended && !this.#sealed()))) {
      const entries = await api.getLines(api.ofRun(this.id, "journal"), this.#signal);
      for (const entry of entries) this.history.add(entry);
    }
    this.run = run;
    const seen = (step) => this.history.step(step.path)?.entries.length;
    this.#live = new Map(run.steps.map((step) => [keyOf(step.path), { step, seen: seen(step) }]));
    if (run.withheld || run.ended || this.#sealed() || document.hidden) this.#hangUp();
    else this.#follow();
    this.#announce();
    return !run.ended;
  }

  async #loadGraph() {
    try {
      this.graph = await this.#get("graph");
    } catch (error) {
      if (error.passing) throw error;
      this.graphProblem = error;
    }
  }

  #get(part) {
    return api.get(api.ofRun(this.id, part), {}, this.#signal);
  }

  #sealed() {
    return this.history.entries.at(-1)?.kind === "seal";
  }

  /** A stream that breaks is opened again by the next load, which also reports why. */
  #follow() {
    if (this.#stream || this.#signal.aborted) return;
    this.#stream = new EventSource(
      `${api.ofRun(this.id, "events")}?after=${this.history.entries.length - 1}`,
    );
    this.#stream.addEventListener("entry", ({ data }) => {
      this.history.add(JSON.parse(data).entry);
      this.refresh();
      this.#announce();
    });
    for (const end of ["ended", "error"]) this.#stream.addEventListener(end, () => this.#hangUp());
  }

  #hangUp() {
    this.#stream?.close();
    this.#stream = null;
  }

  #announce() {
    const delay = this.#timer === null ? 0 : REDRAW_MS;
    this.#timer ||= setTimeout(() => {
      this.#timer = 0;
      if (!this.#signal.aborted) this.#changed();
    }, delay);
  }
}
