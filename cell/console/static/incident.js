// What an operator can do about a held step.

import { ask, typedJson } from "./actions.js";
import * as api from "./api.js";
import { h } from "./dom.js";
import { Draft } from "./forms/drafts.js";
import { isCompensation } from "./run/history.js";
import { button, code, field, toast } from "./widgets.js";

export const ACTIONS = {
  retry: {
    verb: "Retry",
    text: "The step runs again, with all of its attempts. If it has already taken effect, it may do so twice.",
  },
  supply: {
    verb: "Supply output",
    text: "The step completes with this output. Only an inbox's form or an agent's output schema checks it.",
  },
  skip: {
    verb: "Skip",
    text: "The run goes on past the step, which gives no output. If a rerun holds it because the old run completed it, it takes the old result.",
  },
  cancel_branch: { verb: "Cancel branch", text: "All that depends on the step is skipped.", danger: true },
  fail: { verb: "Fail", text: "The failure takes its course, which may end the run.", danger: true },
};
const NOT_UNDONE = "The step is not undone: what it did stays. The run goes on to its next compensation.";
/** For a compensation, every action but a retry goes on to the next one. */
const UNDOING = {
  retry: ACTIONS.retry.text,
  supply: "The step counts as undone, which nothing checks. The run goes on to its next compensation.",
};

export function incidentButtons(run, step, done) {
  if (!api.may("admin") || !step.actions.length) return null;
  const offer = (action) =>
    button(ACTIONS[action].verb, () => resolve(run, step, action, done), {
      "data-key": `${action} ${run} ${step.incident}`,
    });
  return h("div", { class: "buttons" }, step.actions.map(offer));
}

function resolve(run, step, action, done) {
  const draft = new Draft("supply", run, step.node);
  const area = h("textarea", { class: "json", rows: 5, required: true });
  const typed = action === "supply" && draft.bind("output", area, "");
  ask({
    ...ACTIONS[action],
    ...(isCompensation(step.path) && { text: UNDOING[action] ?? NOT_UNDONE }),
    title: `${ACTIONS[action].verb}: ${step.node}, after attempt ${step.attempt}`,
    controls: [
      code(step.why),
      h("small", {}, `In the run ${run}`),
      typed && field("Output, as JSON", typed),
    ],
    async act() {
      const output = typed ? typedJson(typed.value, "the output") : null;
      const { node, attempt, incident } = step;
      await api.post(api.ofRun(run, "resolve"), { action, node, attempt, incident, output });
      draft.discard();
      toast(action === "retry" ? `Trying ${node} again.` : `You chose for ${node}: ${ACTIONS[action].verb}.`);
      done(ACTIONS[action].verb);
    },
  });
}
