// All that is known of one run, kept up to date: its status, its graph and its journal.

import * as api from "../api.js";
import { poll } from "../polling.js";
import { History, keyOf, stateOf } from "./history.js";
import { findUndoer } from "./undoer.js";

const REDRAW_MS = 200;
/** A run that has ended may yet be rerun or redacted. */
const ENDED_PAUSE_MS = 15_000;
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
  /** Null until the run has ended, and for a person who may not rerun it. */
  rerunPoint = null;
  /** For a child that completed, the run above it that has failed or was stopped, and so undoes its steps. */
  undoneBy = null;
  history = new History();
  /** By its path as text, what has come so far of each turn of a model. See `wantReplies`. */
  replies = new Map();
  #undoer = null;
  #withReplies = false;
  #rerunKnown = null;
  #live = new Map();
  #stream = null;
  #timer = null;
  #signal;
  #changed;

  constructor(id, signal, notice, changed) {
    this.id = id;
    this.#signal = signal;
    this.#changed = changed;
    const pause = () => (this.run?.ended && !this.#undoer?.busy ? ENDED_PAUSE_MS : null);
    this.refresh = poll(signal, notice, () => this.#load(), pause);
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
    const step = this.history.step(path);
    const state = this.standing(path)?.state ?? (step && stateOf(step));
    return PLAINER.get(state) ?? state ?? (this.run.ended ? "not_run" : "pending");
  }

  waits() {
    // A run that is held as a whole waits for its release, whatever its steps say.
    if (this.run.status === "held" && this.run.error) return [];
    return this.run.steps.filter((step) => step.state !== "running" && this.standing(step.path));
  }

  /** Replies cost the cell more than entries do, so they are asked for only while they are shown. */
  wantReplies(wanted) {
    if (wanted === this.#withReplies) return;
    this.#withReplies = wanted;
    if (!this.#stream) return;
    this.#hangUp();
    this.#follow();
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
    if (!run.withheld && (!this.run || (run.ended && !this.history.sealed))) {
      const entries = await api.getLines(api.ofRun(this.id, "journal"), this.#signal);
      for (const entry of entries) this.history.add(entry);
    }
    this.run = run;
    const seen = (step) => this.history.step(step.path)?.entries.length;
    this.#live = new Map(run.steps.map((step) => [keyOf(step.path), { step, seen: seen(step) }]));
    if (run.withheld || run.ended || this.history.sealed || document.hidden) this.#hangUp();
    else this.#follow();
    this.#announce();
    await Promise.all([this.#loadRerunPoint(run), this.#loadUndoing(run)]);
  }

  async #loadUndoing(run) {
    if (run.status !== "completed") return;
    this.#undoer ??= await findUndoer(run, this.#signal);
    if (!this.#undoer) return;
    this.undoneBy = this.#undoer.id;
    await this.#undoer.tell(this.history);
    this.#announce();
  }

  /** The cell reads journals for it, so it is not asked again unless something hints at a change. */
  async #loadRerunPoint(run) {
    if (!run.ended || run.withheld || !["read", "drive", "admin"].every(api.may)) return;
    const known = keyOf([run.reruns, run.error]);
    if (known === this.#rerunKnown && !(run.parent && this.rerunPoint.refusal)) return;
    this.rerunPoint = await this.#get("rerun").catch((error) => {
      if (error.passing) throw error;
      return { refusal: error.message, latest: null, node: null };
    });
    this.#rerunKnown = known;
    this.#announce();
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

  /** A stream that breaks is opened again by the next load, which also reports why. */
  #follow() {
    if (this.#stream || this.#signal.aborted) return;
    const asked = `after=${this.history.entries.length - 1}&replies=${this.#withReplies}`;
    this.#stream = new EventSource(`${api.ofRun(this.id, "events")}?${asked}`);
    this.#stream.addEventListener("piece", ({ data }) => {
      const { node, offset, text, ended } = JSON.parse(data).piece;
      if (ended === "failed") this.replies.delete(node);
      else this.replies.set(node, (offset ? this.replies.get(node) : "") + text);
      this.#announce();
    });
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
