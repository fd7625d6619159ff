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
/** What an operator looks for first comes last. */
const GRAVITY = [
  "queued",
  "waiting",
  "running",
  "undoing",
  "lost",
  "not_undone",
  "failed",
  "undo_held",
  "held",
];
const UNDOING = new Map([
  ["completed", "undone"],
  ["held", "undo_held"],
  ["failed", "not_undone"],
  ["skipped", "not_undone"],
]);

/** 0 for a state that needs no look. */
export function gravity(state) {
  return GRAVITY.indexOf(state) + 1;
}

/** Of things with a `state`: the last of those that most need a look, or else the first. */
export function gravest(all) {
  const most = all.reduce((found, { state }) => Math.max(found, gravity(state)), 0);
  return most ? all.findLast(({ state }) => gravity(state) === most) : all[0];
}

/** A step that completed may since have been undone, or have done nothing in this run. */
export function stateOf({ state, compensations, reused, acted }) {
  if (state !== "completed") return state;
  const undoing = compensations.map((each) => ({ state: UNDOING.get(each.state) ?? "undoing" }));
  return gravest(undoing)?.state ?? (reused && !acted ? "reused" : state);
}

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
  #left = new Map();

  get sealed() {
    return this.entries.at(-1)?.kind === "seal";
  }

  step(path) {
    return this.steps.get(keyOf(path));
  }

  /** The passes or items that the step at a path has begun, each with its `number` and its gravest `state`. */
  passes(path) {
    const begun = Map.groupBy(this.step(path)?.inner ?? [], (inner) => inner.path[path.length - 1][1]);
    begun.delete(null);
    const summed = (steps) => gravest(steps.map((step) => ({ state: stateOf(step) }))).state;
    return [...begun].map(([number, steps]) => ({ number, state: summed(steps) }));
  }

  /** What the paths of the compensations that a child has left to this run begin with. */
  pathOfChild(run) {
    const { path } = this.entries.find(({ kind, detail }) => kind === "child" && detail.run === run);
    const launches = this.step(path).entries.filter(({ kind }) => kind === "child");
    const number = launches.findIndex(({ detail }) => detail.run === run) + 1;
    return number === 1 ? path : withIndex(path, number);
  }

  /** Take in the compensations of this run's steps from the history of a run above it, which has them. */
  followUndoing(above, prefix) {
    for (const { path: whole, state } of above.steps.values()) {
      const path = whole.slice(prefix.length);
      if (!isCompensation(path) || keyOf(whole.slice(0, prefix.length)) !== keyOf(prefix)) continue;
      if (!this.#left.has(keyOf(path))) this.#left.set(keyOf(path), this.#undoes(path, {}));
      this.#left.get(keyOf(path)).state = state;
    }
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
    const owner = this.#owner(path.slice(0, -1));
    const step = {
      path,
      node,
      owner,
      state: "queued",
      entries: [],
      attempts: [],
      inner: [],
      compensations: [],
    };
    this.steps.set(keyOf(path), step);
    owner?.inner.push(step);
    return isCompensation(path) ? this.#undoes(path, step) : step;
  }

  #undoes(path, compensation) {
    for (let each = this.#owner(path.slice(0, -1)); each; each = each.owner) {
      each.compensations.push(compensation);
    }
    return compensation;
  }

  /** The compensations that a child has left to this run have paths through steps of the child. */
  #owner(above) {
    if (!above.length) return null;
    return this.step(above) ?? this.step(withIndex(above, null)) ?? this.#owner(above.slice(0, -1));
  }

  #extend(step, entry) {
    step.entries.push(entry);
    step.state = stateAfter(entry) ?? step.state;
    const acted = entry.detail?.lease !== undefined || ["child", "vote"].includes(entry.kind);
    for (let each = step; each; each = each.owner) {
      each.acted ||= acted;
      each.reused ||= Boolean(entry.detail?.reused);
    }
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
      if (entry.kind === "completed" && open.placed?.reused) open.state = "reused";
    }
  }
}

/** In a body, a node that is only named so follows an index. */
export function isCompensation(path) {
  return path.at(-1)?.[0] === "compensate" && path.at(-2)?.[1] === null;
}

function stateAfter({ kind, outcome, detail }) {
  if (kind === "operator") return RESOLVED.get(outcome);
  if (kind === "failed" && outcome === "cancelled") return "cancelled";
  return kind === "failed" && detail?.fault === "lost" ? "lost" : STATES.get(kind);
}
