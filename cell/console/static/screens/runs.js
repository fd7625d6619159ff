// The list of runs, with its filters in the address.

import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { capital, duration } from "../format.js";
import { poll } from "../polling.js";
import { address, runAddress } from "../routes.js";
import { badge, empty, field, pager, runLink, table, time } from "../widgets.js";

const PAGE_SIZE = 25;
const STATUSES = ["running", "waiting", "held", "paused", "completed", "failed", "refused", "cancelled"];
const NAMES = ["workflow", "label", "correlation", "initiator"];
const MOMENTS = ["since", "until"];

export function runsScreen({ query, signal }) {
  const [notice, list] = [h("div", {}), h("div", {})];
  poll(signal, notice, async () => {
    const page = await api.get("/v1/runs", request(query), signal);
    redraw(list, page, () => [rows(page, query), pager("runs", query, page.cursor)]);
  });
  return [h("div", { class: "heading" }, h("h1", {}, "Runs"), opener()), filters(query), notice, list];
}

/** For an id from a log or an alert. */
function opener() {
  const input = h("input", { placeholder: "Run id", "aria-label": "Run id", required: true, size: 28 });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = runAddress(input.value.trim());
  }
  return h("form", { class: "buttons", onsubmit }, input, h("button", {}, "Open"));
}

function request(query) {
  return {
    ...Object.fromEntries(NAMES.map((name) => [name, query[name]])),
    ...Object.fromEntries(MOMENTS.map((name) => [name, new Date(query[name]).toJSON()])),
    ...(query.status === "live" ? { live: true } : { status: query.status }),
    cursor: query.cursor,
    limit: PAGE_SIZE,
  };
}

function filters(query) {
  const option = (value, label) => h("option", { value, selected: value === query.status }, label);
  const statuses = [
    option("", "Any"),
    option("live", "Not ended"),
    STATUSES.map((s) => option(s, capital(s))),
  ];
  const input = (type) => (name) => field(capital(name), h("input", { type, name, value: query[name] }));
  function onsubmit(event) {
    event.preventDefault();
    const given = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    location.hash = address("runs", Object.fromEntries(given));
  }
  const clear = isFiltered(query) && h("a", { class: "button", href: address("runs") }, "Clear");
  return h(
    "form",
    { class: "filters", role: "search", onsubmit },
    field("Status", h("select", { name: "status" }, statuses)),
    NAMES.map(input("text")),
    MOMENTS.map(input("datetime-local")),
    h("div", { class: "buttons" }, h("button", { class: "primary" }, "Filter"), clear),
  );
}

function isFiltered(query) {
  return ["status", ...NAMES, ...MOMENTS].some((name) => query[name]);
}

function rows({ runs, cursor }, query) {
  if (runs.length)
    return table(["Workflow", "Status", "Label", "Started", "Took", "By", "Run"], runs.map(row));
  if (cursor) return empty("None of the runs so far fits. There are older ones to look through.");
  return empty(isFiltered(query) ? "No run fits these filters." : "No runs yet.");
}

function row(run) {
  const marks = [run.parent && "child", run.rerun_of && "rerun", run.mock && "mocked"].filter(Boolean);
  return [
    [runLink(run.id, h("strong", {}, run.workflow)), marks.map((mark) => h("span", { class: "chip" }, mark))],
    badge(run.status),
    run.label,
    time(run.started),
    run.ended && duration(new Date(run.ended) - new Date(run.started)),
    run.initiator ?? run.caller,
    h("code", { class: "soft" }, run.id),
  ];
}
