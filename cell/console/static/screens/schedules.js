// The schedules, and what an admin can do about each.

import { ask, newKey } from "../actions.js";
import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { count, moment } from "../format.js";
import { typedMoment, zoneHint } from "../forms/moments.js";
import { poll } from "../polling.js";
import { address, runAddress, workflowAddress } from "../routes.js";
import { badge, button, empty, facts, field, runLink, time, toast } from "../widgets.js";

const OVERLAPS = {
  skip: "A due time is skipped",
  queue: "A due time waits its turn",
  allow: "A due time starts its run anyway",
};

export function schedulesScreen({ signal }) {
  const [notice, list] = [h("div", {}), h("div", { class: "cards" })];
  const refresh = poll(signal, notice, async () => {
    const schedules = await api.get("/v1/schedules", {}, signal);
    const cards = () => schedules.map((each) => card(each, refresh));
    redraw(list, schedules, () => (schedules.length ? cards() : empty("There is no schedule.")));
  });
  return [h("h1", {}, "Schedules"), notice, list];
}

function card(schedule, refresh) {
  const { name, workflow, paused, last } = schedule;
  const link = (href, label) => h("a", { href, "data-key": `${name} ${href}` }, label);
  const offer = (label, act, key = label) =>
    button(label, () => act(schedule, refresh), { "data-key": `${key} ${name}` });
  return h(
    "article",
    { class: "card stack", "aria-label": name },
    h("div", { class: "heading" }, h("h2", {}, name), badge(paused ? "paused" : "ready")),
    facts([
      ["Workflow", link(workflowAddress(workflow), workflow)],
      ["Due", [h("code", {}, schedule.cron), ` in ${schedule.timezone}`]],
      ["Next", schedule.next ? time(schedule.next) : "None"],
      ["Last", last && [last.run ? runLink(last.run, time(last.due)) : time(last.due), skipped(last)]],
      ["During a run", OVERLAPS[schedule.overlap]],
      ["Runs", link(runsOf(name), "Show them")],
    ]),
    h(
      "div",
      { class: "buttons foot" },
      offer(paused ? "Resume" : "Pause", pauseOrResume, "Switch"),
      offer("Run now", trigger),
      offer("Backfill", backfill),
    ),
  );
}

function skipped(firing) {
  return firing.skipped && h("div", { class: "soft" }, `Skipped: ${firing.skipped}`);
}

function runsOf(name) {
  return address("runs", { label: `schedule:${name}` });
}

function post(name, verb, body) {
  return api.post(`/v1/schedules/${encodeURIComponent(name)}/${verb}`, body);
}

function pauseOrResume({ name, paused }, refresh) {
  const verb = paused ? "Resume" : "Pause";
  ask({
    title: `${verb} ${name}`,
    text: paused
      ? "It goes on from its next due time. The times that it missed get no run unless you backfill them."
      : "It starts no runs until it is resumed. Those that it has started go on.",
    verb: `${verb} the schedule`,
    act: () => post(name, verb.toLowerCase()).then(refresh),
  });
}

function trigger({ name, workflow }) {
  const key = newKey();
  ask({
    title: `Run ${name} now`,
    text: `This starts one run of ${workflow}, as if it were due now.`,
    verb: "Start the run",
    async act() {
      location.hash = runAddress((await post(name, "trigger", { key })).id);
    },
  });
}

/** A dry run first, so that the person sees how many runs they ask for. */
function backfill({ name }) {
  const [since, until] = [true, false].map((required) => h("input", { type: "datetime-local", required }));
  ask({
    title: `Backfill ${name}`,
    text: `Each due time that has had no run gets one. You will see them first. ${zoneHint()}`,
    controls: [field("From", since), field("Before", until, "Leave it empty for now.")],
    verb: "Preview",
    async act() {
      const range = { since: typedMoment(since.value), until: until.value ? typedMoment(until.value) : null };
      const all = await firings(name, { ...range, dry_run: true });
      const missed = all.filter((each) => !each.run);
      if (!all.length) throw new Error("the schedule was not due in this time");
      if (!missed.length) throw new Error("each due time in this range has had its run");
      confirmBackfill(name, missed, all.length - missed.length);
    },
  });
}

function confirmBackfill(name, missed, had) {
  const [since, last] = [missed[0].due, missed.at(-1).due];
  const times = missed.length === 1 ? moment(since) : `${moment(since)} to ${moment(last)}`;
  ask({
    title: `Backfill ${name}`,
    text: `${count(missed.length, "due time")} had no run: ${times}.${had ? ` The other ${had} had one.` : ""}`,
    verb: `Start ${count(missed.length, "run")}`,
    danger: true,
    async act() {
      // The range ends with the preview's, whatever has become due since.
      const done = await firings(name, { since, until: new Date(Date.parse(last) + 1000).toJSON() });
      const refused = done.filter((each) => !each.run);
      const started = `${count(done.filter((each) => !each.skipped).length, "run")} started`;
      if (refused.length)
        throw new Error(`${started}, and ${refused.length} could not: ${refused[0].skipped}`);
      toast(`${started}.`);
      location.hash = runsOf(name);
    },
  });
}

async function firings(name, asked) {
  const { firings: part, rest } = await post(name, "backfill", asked);
  return rest ? [...part, ...(await firings(name, { ...asked, since: rest }))] : part;
}
