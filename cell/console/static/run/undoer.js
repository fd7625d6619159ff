// A child that completed is undone by a run above it, so that run's journal has its compensations.

import * as api from "../api.js";
import { History } from "./history.js";

/** Null unless a run above this one has failed or was stopped. */
export async function findUndoer(run, signal) {
  const line = [run];
  while (line[0].status === "completed" && line[0].parent) {
    line.unshift(await api.get(api.ofRun(line[0].parent), {}, signal).catch(unless({})));
  }
  const end = line[0].ended ? line[0].status : line[0].ending;
  const ids = line.map(({ id }) => id);
  return end && end !== "completed" ? new Undoer(ids, signal) : null;
}

class Undoer {
  /** It may undo more. */
  busy = true;
  #line;
  #signal;
  #prefix = null;

  /** `line` has the ids of the runs from the one that undoes down to the child. */
  constructor(line, signal) {
    this.id = line[0];
    this.#line = line;
    this.#signal = signal;
  }

  /** Bring the child's history up to date. */
  async tell(history) {
    if (!this.busy) return;
    const wanted = this.#prefix ? [this.id] : this.#line.slice(0, -1);
    const above = await Promise.all(wanted.map((id) => this.#history(id))).catch(unless(null));
    this.busy = above !== null && !above[0].sealed;
    if (!above) return;
    this.#prefix ??= above.flatMap((each, at) => each.pathOfChild(this.#line[at + 1]));
    history.followUndoing(above[0], this.#prefix);
  }

  async #history(run) {
    const history = new History();
    for (const entry of await api.getLines(api.ofRun(run, "journal"), this.#signal)) history.add(entry);
    return history;
  }
}

/** For a run that retention has deleted, or that is not this person's or this cell's to see. */
function unless(instead) {
  return (error) => (error.passing ? Promise.reject(error) : instead);
}
