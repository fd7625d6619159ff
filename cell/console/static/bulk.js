// Acting on every run that fits the filters: count them, ask, and then act on those alone.

import { ask, tell, typedJson } from "./actions.js";
import * as api from "./api.js";
import { fill, h } from "./dom.js";
import { count } from "./format.js";
import { Draft } from "./forms/drafts.js";
import { ACTIONS } from "./incident.js";
import { button, code, field, listed, problem, runLink, toast } from "./widgets.js";
import { chooseTarget, requireLatest } from "./migration.js";

const BATCH = 50;
const LISTED_RUNS = 5;
const VERBS = {
  cancel: {
    name: "Cancel",
    scopes: ["drive"],
    text: "Their steps and children are stopped, and their compensations run. This cannot be undone.",
  },
  pause: {
    name: "Pause",
    scopes: ["admin"],
    text: "No further step of theirs begins until they are resumed.",
  },
  resume: { name: "Resume", scopes: ["admin"], text: "They go on from where they were paused." },
  rerun: {
    name: "Rerun",
    scopes: ["admin", "drive"],
    text: "Each gets a new run that reuses the results which still stand. Approvals are asked for anew.",
    begin: chooseNode,
  },
  resolve: { name: "Resolve incidents of", short: "Resolve", scopes: ["admin"], begin: chooseAction },
  migrate: { name: "Migrate", scopes: ["admin"], begin: tryMigration },
};

export function bulkBar(filters, done) {
  const offer = ([verb, { name, short = name, begin = preview }]) =>
    button(short, () => begin({ verb, filters, done }));
  const allowed = Object.entries(VERBS).filter(([, { scopes }]) => ["read", ...scopes].every(api.may));
  const title = "All runs that fit, on every page";
  return (
    allowed.length > 0 &&
    h(
      "div",
      { class: "buttons", role: "group", "aria-label": title },
      h("small", {}, `${title}:`),
      allowed.map(offer),
    )
  );
}

function preview(job) {
  return select(job).then(
    (selection) => askToAct(job, selection),
    (error) => tell(`${VERBS[job.verb].name} runs`, problem(error)),
  );
}

function chooseNode(job) {
  const node = h("input", {});
  ask({
    title: "Rerun runs",
    text: "You will see how many first.",
    controls: field("From the node", node, "Leave it empty to run again only what did not complete."),
    verb: "Count the runs",
    async act() {
      const chosen = { ...job, fields: { node: node.value.trim() || null } };
      const from =
        chosen.fields.node && h("p", {}, `${chosen.fields.node} and all that follows it run again.`);
      askToAct(chosen, await select(chosen), { controls: from });
    },
  });
}

function chooseAction(job) {
  const options = Object.entries(ACTIONS).map(([value, { verb }]) => h("option", { value }, verb));
  const [node, typed] = [h("input", {}), h("textarea", { class: "json", rows: 3 })];
  const draft = new Draft("supply", job.filters);
  draft.bind("output", typed, "");
  const output = Object.assign(field("Output, as JSON", typed), { hidden: true });
  const menu = h("select", { onchange: () => (output.hidden = menu.value !== "supply") }, options);
  ask({
    title: "Resolve incidents",
    text: "Of these runs and of their children. You will see how many first.",
    controls: [
      field("Action", menu),
      output,
      field("At the node", node, "Leave it empty for every held step."),
    ],
    verb: "Count the runs",
    async act() {
      const supplied = output.hidden ? null : typedJson(typed.value, "the output");
      const fields = { action: menu.value, node: node.value.trim() || null, output: supplied };
      const { verb, text } = ACTIONS[fields.action];
      const selection = await select({ ...job, fields });
      const steps = count(selection.runs.flatMap((each) => each.needs).length, "held step");
      askToAct({ ...job, fields }, selection, {
        text: `${verb}, for ${steps}${fields.node ? ` at ${fields.node}` : ""}. ${text}`,
        controls: !output.hidden && code(typed.value),
        before: () => draft.discard(),
      });
    },
  });
}

function tryMigration(job) {
  return chooseTarget("Migrate runs", job.filters.workflow, async (workflow, progress) => {
    const dry = { ...job, fields: { workflow, dry_run: true } };
    const selection = await select(dry);
    const tried = await apply(dry, selection.runs, progress);
    const possible = tried.filter((each) => each.done);
    if (!progress.isConnected) return;
    if (!possible.length) return tell("No run can be migrated", refusals(tried));
    const changes = Map.groupBy(
      possible.flatMap((each) => each.answers[0].changes),
      (text) => text,
    );
    const lines = [...changes].map(([text, all]) => `${text} (${count(all.length, "run")})`);
    askToAct(
      { ...job, fields: { workflow } },
      { ...selection, runs: possible },
      {
        text: `They would follow the latest version of ${workflow} from here on.`,
        controls: [listed(lines), refusals(tried)],
        before: () =>
          Promise.all([possible[0], possible.at(-1)].map((each) => requireLatest(each.answers[0]))),
      },
    );
  });
}

function askToAct(job, { runs, earlier }, { text = VERBS[job.verb].text, controls, before } = {}) {
  const verb = `${VERBS[job.verb].name} ${count(runs.length, "run")}`;
  const progress = h("p", { role: "status" });
  ask({
    title: `${verb}?`,
    text,
    controls: [
      h("small", {}, `Filters: ${described(job.filters)}`),
      earlier > 0 && h("p", {}, `An earlier try, which was cut off, saw to ${count(earlier, "more run")}.`),
      controls,
      progress,
    ],
    verb,
    danger: true,
    async act() {
      const outcomes = await apply(job, runs, progress, before).finally(job.done);
      const done = outcomes.filter((each) => each.done && !each.error).length;
      const needless = outcomes.filter((each) => !each.done && !each.error).length;
      const summary = `Done for ${done.toLocaleString()} of ${count(runs.length, "run")}.`;
      if (!progress.isConnected) return toast(`Stopped. ${summary}`);
      const rest = needless > 0 && ` ${count(needless, "run")} had no need of it any more.`;
      tell(verb, [h("p", {}, summary, rest), refusals(outcomes)]);
    },
  });
}

function described({ attributes = {}, ...plain }) {
  return [...Object.entries(plain), ...Object.entries(attributes)].map((pair) => pair.join("=")).join(", ");
}

function send({ verb, filters, fields }, more) {
  return api.post("/v1/bulk", { verb, arguments: fields, ...filters, ...more });
}

/** The `runs` that need it, of which there is at least one, and how many were seen to `earlier`. */
async function select(job) {
  const found = [];
  let cursor = null;
  do {
    const batch = await send(job, { dry_run: true, cursor });
    found.push(...batch.outcomes);
    cursor = batch.cursor;
  } while (cursor);
  const runs = found.filter((each) => !each.done);
  if (runs.length) return { runs, earlier: found.length - runs.length };
  if (!found.length) throw new Error("none of the runs that fit needs this");
  await send(job, { runs: [] });
  throw new Error(`an earlier try, which was cut off, has seen to all ${count(found.length, "run")}`);
}

/** The job stays open until the last answer has come, so a repeat does nothing twice. Leaving stops it. */
async function apply(job, runs, progress, before = null) {
  const [outcomes, open] = [[], !job.fields?.dry_run];
  for (let first = 0; first < runs.length; first += BATCH) {
    await before?.();
    if (!progress.isConnected) return outcomes;
    fill(progress, `${first.toLocaleString()} of ${runs.length.toLocaleString()}…`);
    const part = runs.slice(first, first + BATCH);
    const counted = Object.fromEntries(part.map(({ run, needs }) => [run, needs]));
    const batch = await send(job, { runs: Object.keys(counted), counted, keep_open: open });
    outcomes.push(...batch.outcomes);
  }
  await send(job, { runs: [] });
  return outcomes;
}

function refusals(outcomes) {
  const refused = outcomes.filter((each) => each.error);
  const byReason = Map.groupBy(refused, ({ run, error }) => error.replaceAll(run, "RUN"));
  const line = ([reason, all]) => [
    h("p", { class: "prose" }, reason),
    all.slice(0, LISTED_RUNS).map(({ run }) => [runLink(run), " "]),
    all.length > LISTED_RUNS && h("small", {}, `and ${count(all.length - LISTED_RUNS, "more run")}`),
  ];
  return (
    refused.length > 0 && [
      h("h3", {}, `Refused for ${count(refused.length, "run")}`),
      listed([...byReason].map(line)),
    ]
  );
}
