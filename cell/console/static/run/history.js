// A journal's entries, gathered by step and by attempt.

const ENDINGS = new Set(["completed", "failed"]);
const STATES = new Map([
  ["intent", "queued"],
  ["executing", "running"],
  ["waiting", "waiting"],
  ["child", "running"],
  ["held", "held"],
  ["completed", "completed"],
  ["failed", "failed"],
  ["faulted", "failed"],
  ["skipped", "skipped"],
]);
const RESOLVED = new Map([
  ["supply", "completed"],
  ["skip", "skipped"],
  ["cancel_branch", "skipped"],
  ["fail", "failed"],
  ["retry", "queued"],
]);

export function keyOf(path) {
  return JSON.stringify(path);
}

/** The same path, with another pass or item at its end. Null gives the step that owns them all. */
export function withIndex(path, index) {
  return [...path.slice(0, -1), [path.at(-1)[0], index]];
}

export class History {
  entries = [];
  /** The entries of the run itself. */
  own = [];
  steps = new Map();
  attempts = [];
  /** The `start` and each `takeover`. */
  claims = [];
  paused = false;

  step(path) {
    return this.steps.get(keyOf(path));
  }

  /** The numbers of the passes or items that the step at a path has begun. */
  passes(path) {
    const numbers = this.step(path)?.inner.map((inner) => inner.path[path.length - 1][1]);
    return [...new Set(numbers)].filter((number) => number !== null);
  }

  add(entry) {
    if (entry.seq < this.entries.length) return;
    entry.at = Date.parse(entry.time);
    this.entries.push(entry);
    if (entry.kind === "start" || entry.kind === "takeover") this.claims.push(entry);
    if (entry.path.length) this.#extend(this.step(entry.path) ?? this.#open(entry), entry);
    else this.own.push(entry);
    if (entry.kind === "pause" || entry.kind === "resume") this.paused = entry.kind === "pause";
  }

  #open({ path, node }) {
    const step = { path, node, state: "queued", entries: [], attempts: [], inner: [] };
    this.steps.set(keyOf(path), step);
    const above = path.slice(0, -1);
    if (above.length) (this.step(above) ?? this.step(withIndex(above, null)))?.inner.push(step);
    return step;
  }

  #extend(step, entry) {
    step.entries.push(entry);
    step.state = stateAfter(entry) ?? step.state;
    const last = step.attempts.at(-1);
    const open = last?.ended === null ? last : null;
    if (entry.kind === "intent") {
      if (open) Object.assign(open, { ended: entry.at, state: "lost" });
      const { attempt: number, cell, at: began } = entry;
      const attempt = { step, number, cell, began, ended: null, state: step.state, placed: null };
      step.attempts.push(attempt);
      this.attempts.push(attempt);
    } else if (open) {
      open.state = step.state;
      if (entry.kind === "executing")
        Object.assign(open, { cell: entry.cell, began: entry.at, placed: entry.detail });
      if (ENDINGS.has(entry.kind)) open.ended = entry.at;
    }
  }
}

function stateAfter({ kind, outcome, detail }) {
  if (kind === "operator") return RESOLVED.get(outcome);
  if (kind === "failed" && outcome === "cancelled") return "cancelled";
  return kind === "failed" && detail?.fault === "lost" ? "lost" : STATES.get(kind);
}
