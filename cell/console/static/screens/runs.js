// The list of runs, with its filters in the address.

import * as api from "../api.js";
import { bulkBar } from "../bulk.js";
import { fill, h, redraw } from "../dom.js";
import { filterForm, period, periodFilters, textFilter } from "../filters.js";
import { capital, duration } from "../format.js";
import { poll } from "../polling.js";
import { runAddress } from "../routes.js";
import { badge, empty, field, pager, runLink, statusOf, table, time } from "../widgets.js";

const PAGE_SIZE = 25;
const STATUSES = ["running", "waiting", "held", "paused", "completed", "failed", "refused", "cancelled"];
const NAMES = ["workflow", "search", "key", "label", "correlation", "initiator"];
const ATTRIBUTE = /^attributes\[(.*)\]$/;

export function runsScreen({ query, signal }) {
  const [notice, list] = [h("div", {}), h("div", {})];
  const asked = filtersIn(query);
  const filtered = Object.keys(asked).length > 0;
  const refresh = poll(signal, notice, async () => {
    const { attributes = {}, ...plain } = asked;
    const named = Object.fromEntries(Object.entries(attributes).map(attributeField));
    const fields = { ...plain, ...named, errors: true, cursor: query.cursor, limit: PAGE_SIZE };
    const page = await api.get("/v1/runs", fields, signal);
    redraw(list, page, () => [rows(page, filtered), pager("runs", query, page.cursor)]);
  });
  const form = filterForm("runs", filtered, controls(query, asked), (pairs) => pairs.map(inAddress));
  return [
    h("div", { class: "heading" }, h("h1", {}, "Runs"), opener()),
    form,
    whileApplied(form, filtered && bulkBar(asked, refresh)),
    notice,
    list,
  ];
}

/** An action goes by the filters of the address, so it is offered only while the form shows those. */
function whileApplied(form, bar) {
  const typed = () => JSON.stringify([...new FormData(form)].map(([, value]) => value.trim()));
  const [applied, place] = [typed(), h("div", {}, bar)];
  const hint = h("small", {}, "Press Filter to act on the runs that fit.");
  if (bar) form.addEventListener("input", () => fill(place, typed() === applied ? bar : hint));
  return place;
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

/** Those that are given, as the body of a request has them. */
function filtersIn(query) {
  const attributes = Object.entries(query)
    .filter(([name, value]) => value && ATTRIBUTE.test(name))
    .map(([name, value]) => [name.match(ATTRIBUTE)[1], value]);
  const all = {
    ...Object.fromEntries(NAMES.map((name) => [name, query[name]])),
    ...period(query),
    ...(query.status === "live" ? { live: true } : { status: query.status }),
    attributes: attributes.length > 0 && Object.fromEntries(attributes),
  };
  return Object.fromEntries(Object.entries(all).filter(([, value]) => value));
}

function attributeField([name, value]) {
  return [`attributes[${name}]`, value];
}

function inAddress([name, value]) {
  return name === "attribute" ? attributeField(value.match(/^(.*?)\s*=\s*(.*)$/).slice(1)) : [name, value];
}

function controls(query, { attributes = {}, label, correlation, initiator, since, until }) {
  const option = (value, text) => h("option", { value, selected: value === query.status }, text);
  const statuses = [
    option("", "Any"),
    option("live", "Not ended"),
    STATUSES.map((s) => option(s, capital(s))),
  ];
  const shape = {
    name: "attribute",
    placeholder: "name=value",
    title: "name=value",
    pattern: "[^=]+=.*\\S.*",
  };
  const attribute = (value) => field("Attribute", h("input", { ...shape, value }));
  const given = Object.entries(attributes).map((pair) => pair.join("="));
  const more = [
    textFilter(query, "label", "Whole label"),
    textFilter(query, "correlation"),
    textFilter(query, "initiator"),
    periodFilters(query),
  ];
  return [
    field("Status", h("select", { name: "status" }, statuses)),
    textFilter(query, "workflow"),
    textFilter(query, "search", "Label contains"),
    textFilter(query, "key"),
    [...given, ""].map(attribute),
    h(
      "details",
      { open: Boolean(label ?? correlation ?? initiator ?? since ?? until) },
      h("summary", {}, "More filters"),
      h("div", { class: "filters" }, more),
    ),
  ];
}

function rows({ runs, cursor }, filtered) {
  if (runs.length)
    return table(["Workflow", "Status", "Label", "Started", "Took", "By", "Run"], runs.map(row));
  if (cursor) return empty("None of the runs so far fits. There are older ones to look through.");
  return empty(filtered ? "No run fits these filters." : "No runs yet.");
}

function row(run) {
  const marks = [run.parent && "child", run.rerun_of && "rerun", run.mock && "mocked"].filter(Boolean);
  const held = run.steps.find((step) => step.state === "held");
  const error = run.error ?? (held && `${held.node}: ${held.why}`);
  const attributes = Object.entries(run.attributes).map((pair) => chip(pair.join("=")));
  return [
    [runLink(run.id, h("strong", {}, run.workflow)), marks.map(chip)],
    h(
      "div",
      {},
      badge(statusOf(run)),
      run.reruns.length > 0 && [" ", runLink(run.reruns.at(-1), "was rerun")],
      error && h("small", { class: "error", title: error }, error),
    ),
    (run.label ?? attributes[0]) && h("div", {}, run.label, h("div", { class: "chips" }, attributes)),
    time(run.started),
    run.ended && duration(new Date(run.ended) - new Date(run.started)),
    run.initiator ?? run.caller,
    h("code", { class: "soft" }, run.id),
  ];
}

function chip(text) {
  return h("span", { class: "chip" }, text);
}
