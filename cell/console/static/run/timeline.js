// The run in time: a lane for each cell, with when it coordinated and the attempts that it ran.

import { h, redraw } from "../dom.js";
import { clock, count, duration, words } from "../format.js";
import { button, empty, tone } from "../widgets.js";
import { keyOf } from "./history.js";

const ROWS_AT_ONCE = 100;
const TICKS = [0, 0.25, 0.5, 0.75];

export class TimelineView {
  #feed;
  #choose;
  #step = null;
  /** By cell, the number of the page of its attempts that is shown. */
  #pages = new Map();
  element = h("div", { class: "view timeline", onkeydown: moveFocus });

  constructor(feed, choose) {
    this.#feed = feed;
    this.#choose = choose;
  }

  update(step) {
    const { run, history } = this.#feed;
    this.#step = step;
    // While nothing is under way, the time until now would only squeeze what did happen.
    const now = !run.ended && history.attempts.some(({ ended }) => ended === null) ? Date.now() : 0;
    const data = [history.entries.length, step, [...this.#pages], Math.floor(now / 1000)];
    redraw(this.element, data, () =>
      history.entries.length ? this.#lanes(now) : empty("No cell has taken it yet."),
    );
  }

  #lanes(now) {
    const { entries, attempts, claims } = this.#feed.history;
    const start = entries[0].at;
    const end = entries.reduce((latest, entry) => Math.max(latest, entry.at), Math.max(now, start + 1));
    const percent = (length) => `${(100 * Math.max(length, 0)) / (end - start)}%`;
    const span = (from, to) => ({ left: percent(from - start), width: percent((to ?? end) - from) });
    const byCell = Map.groupBy(attempts, (attempt) => attempt.cell);
    const cells = new Set([...claims.map((claim) => claim.cell), ...byCell.keys()]);
    const tick = (share) =>
      h(
        "span",
        { style: { left: `${100 * share}%` } },
        share ? `+${duration(share * (end - start))}` : clock(start),
      );
    return [
      h("div", { class: "row axis" }, h("span", {}), h("span", { class: "track" }, TICKS.map(tick))),
      [...cells].map((cell) => this.#lane(cell, byCell.get(cell) ?? [], span)),
    ];
  }

  #lane(cell, attempts, span) {
    const page = this.#pages.get(cell) ?? 0;
    const shown = attempts.slice(page * ROWS_AT_ONCE, (page + 1) * ROWS_AT_ONCE);
    const stop = shown.find((attempt) => keyOf(attempt.step.path) === keyOf(this.#step)) ?? shown[0];
    const turn = (label, to) => {
      const show = () => {
        this.#pages.set(cell, to);
        this.update(this.#step);
      };
      return (
        to >= 0 && to * ROWS_AT_ONCE < attempts.length && button(label, show, { "data-key": label + cell })
      );
    };
    const range = `${page * ROWS_AT_ONCE + 1} to ${page * ROWS_AT_ONCE + shown.length} of `;
    const total = (shown.length < attempts.length ? range : "") + count(attempts.length, "attempt");
    return h(
      "section",
      { "aria-label": cell },
      h("h3", {}, cell, h("small", {}, total), turn("Earlier", page - 1), turn("Later", page + 1)),
      coordinatorBars(this.#feed.history.claims, cell, span),
      shown.map((attempt) => this.#row(attempt, span, attempt === stop)),
    );
  }

  #row({ step, number, began, ended, state }, span, isStop) {
    const name = number > 1 ? `${step.node}, attempt ${number}` : step.node;
    const note = state === "completed" ? duration(ended - began) : words(state);
    return h(
      "button",
      {
        class: "row",
        tabindex: isStop ? 0 : -1,
        title: `${name}: ${words(state)}`,
        "aria-label": `${name}: ${words(state)}`,
        "aria-current": keyOf(step.path) === keyOf(this.#step) && "true",
        "data-key": `${keyOf(step.path)} ${number} ${began}`,
        "data-tone": tone(state),
        onclick: () => this.#choose(step.path),
      },
      h("span", {}, name),
      h("span", { class: "track" }, h("span", { class: "bar", style: span(began, ended) })),
      h("small", {}, note),
    );
  }
}

/** A cell that only takes up again a run which it had parked has not taken it over. */
function coordinatorBars(claims, cell, span) {
  const changes = claims.filter((claim, at) => claim.cell !== claims[at - 1]?.cell);
  const rows = changes.map((claim, at) => {
    if (claim.cell !== cell) return null;
    const name = at ? `took over from ${changes[at - 1].cell}` : "coordinates";
    const bar = h("span", { class: "bar", style: span(claim.at, changes[at + 1]?.at) });
    return h(
      "div",
      { class: at ? "row coordinator-bar takeover" : "row coordinator-bar", title: `${name} at ${clock(claim.at)}` },
      h("span", {}, name),
      h("span", { class: "track" }, bar),
      h("small", {}, `epoch ${claim.epoch}`),
    );
  });
  return rows.filter(Boolean).slice(-ROWS_AT_ONCE);
}

function moveFocus(event) {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!by) return;
  const rows = [...event.currentTarget.querySelectorAll("button.row")];
  rows[rows.indexOf(event.target) + by]?.focus();
  event.preventDefault();
}
