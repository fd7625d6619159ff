// The pieces that several screens share.

import { h } from "./dom.js";
import { capital, moment, words } from "./format.js";
import { address, runAddress } from "./routes.js";

const TOAST_MS = 6000;
const TONES = {
  good: ["completed", "complete", "ready"],
  busy: ["running", "child", "valid_so_far", "finishing"],
  wait: [
    "waiting",
    "approval",
    "message",
    "sleeping",
    "queued",
    "in_line",
    "paused",
    "draining",
    "redacted",
    "mocked",
    "cancelling",
    "failing",
    "undoing",
  ],
  held: ["held", "unplaced", "undo_held"],
  bad: ["failed", "refused", "lost", "invalid", "untrusted_key", "not_undone"],
  past: ["reused"],
};
const ENDINGS = { completed: "finishing", cancelled: "cancelling", failed: "failing", refused: "failing" };
const TONE_OF = new Map(
  Object.entries(TONES).flatMap(([tone, states]) => states.map((each) => [each, tone])),
);

let toastTimer = null;

export function tone(state) {
  return TONE_OF.get(state) ?? "idle";
}

/** That it needs an operator says more than how it will end. */
export function statusOf({ status, ending }) {
  return ending && (status === "running" || status === "waiting") ? ENDINGS[ending] : status;
}

export function badge(state) {
  return h("span", { class: "badge", "data-tone": tone(state) }, words(state));
}

/** A press counts only once the promise of the one before, if it gave one, has settled. */
export function button(label, act, attributes = {}) {
  async function onclick(event) {
    const element = event.currentTarget;
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    try {
      await act(event);
    } finally {
      element.ariaBusy = null;
    }
  }
  return h("button", { type: "button", "data-key": label, onclick, ...attributes }, label);
}

export function runLink(run, label = h("code", {}, run), place = {}) {
  const href = runAddress(run, place);
  return h("a", { href, "data-key": href }, label);
}

export function time(value) {
  return h("time", { datetime: value, title: value }, moment(value));
}

export function field(label, control, hint = null) {
  return h("label", { class: "field" }, h("span", {}, label), control, hint && h("small", {}, hint));
}

/** Pairs of a name and a value. Those without a value are left out. */
export function facts(pairs, kind = "facts") {
  const rows = pairs.filter(([, value]) => value);
  return h(
    "dl",
    { class: kind },
    rows.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

/** On a narrow screen each row becomes a card, whose cells show their `data-label`. */
export function table(headings, rows) {
  const row = (cells) =>
    h(
      "tr",
      {},
      cells.map((cell, at) => h("td", { "data-label": headings[at] }, cell)),
    );
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  return h("div", { class: "table" }, h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(row))));
}

export function code(text) {
  return h("pre", { tabindex: 0 }, text);
}

export function empty(text) {
  return h("p", { class: "empty" }, text);
}

export function listed(items) {
  const item = (content) => h("li", {}, content);
  return items.length > 0 && h("ul", { class: "listed", tabindex: 0 }, items.map(item));
}

export function note(tone, ...content) {
  return h("p", { class: "notice", "data-tone": tone }, content);
}

export function problem(error, more = "") {
  const text = `${capital(error.message.replace(/\.$/, ""))}.${more}`;
  return h("p", { class: "notice", "data-tone": "bad", role: "alert" }, text);
}

/** Cursors only lead on, so the way back is the browser's own. */
export function pager(screen, query, cursor) {
  const link = (label, to) =>
    h("a", { class: "button", href: address(screen, { ...query, cursor: to }), "data-key": label }, label);
  return h("div", { class: "pager" }, query.cursor && link("Newest", null), cursor && link("Older", cursor));
}

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), TOAST_MS);
}
