// Running a run's work again. That of a child is done again by a rerun of the topmost run above it.

import { ask, newKey } from "../actions.js";
import * as api from "../api.js";
import { runAddress } from "../routes.js";
import { button, note } from "../widgets.js";

/** Without a node, only what did not complete runs again. */
export function rerunButton({ id, rerunPoint: point }, step) {
  if (!point || point.refusal) return null;
  const node = step && [point.node, step].filter(Boolean).join("/");
  const again = point.latest !== null;
  const made = point.run === id ? "A new run" : `This is a child, so its top run ${point.run} is rerun. That`;
  const anew = node ? "This node and all that follows it run again" : "What did not complete runs again";
  function open() {
    // The key makes a second press, after an answer that was lost, give the same run.
    const key = newKey();
    ask({
      title: node ? `Rerun from ${node}` : "Rerun",
      text: `${made} reuses the results that still stand. ${anew}, and every approval is asked for anew.`,
      controls:
        again && note("bad", `This was rerun already, as ${point.latest}. What that did will be done again.`),
      verb: again ? "Rerun a second time" : "Start the rerun",
      danger: again,
      async act() {
        location.hash = runAddress((await api.post(api.ofRun(point.run, "rerun"), { node, key, again })).id);
      },
    });
  }
  return button(node ? "Rerun from here" : "Rerun", open);
}
