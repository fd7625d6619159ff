// The run's entries, as they were written.

import { h, redraw } from "../dom.js";
import { count, fineClock, moment, words } from "../format.js";
import { button, table } from "../widgets.js";

const PAGE_SIZE = 100;

export class JournalView {
  #feed;
  #choose;
  #page = 0;
  #wanted = "";
  #pager = h("div", { class: "trail" });
  #rows = h("div", { class: "scrolls" });

  constructor(feed, choose) {
    this.#feed = feed;
    this.#choose = choose;
    const oninput = ({ target }) => {
      this.#wanted = target.value.trim().toLowerCase();
      this.#turn(0);
    };
    const name = "Node, kind or cell";
    const filter = h("input", { type: "search", placeholder: name, "aria-label": name, oninput });
    this.element = h(
      "div",
      { class: "view" },
      h("div", { class: "toolbar" }, this.#pager, filter),
      this.#rows,
    );
  }

  update() {
    const fits = (entry) =>
      `${entry.node ?? ""} ${entry.kind} ${entry.cell}`.toLowerCase().includes(this.#wanted);
    const entries = this.#feed.history.entries.filter(fits);
    const [page, last] = [this.#page, Math.ceil(entries.length / PAGE_SIZE) - 1];
    const shown = entries.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    redraw(this.#pager, [entries.length, page], () => [
      h(
        "small",
        {},
        count(entries.length, "entry", "entries"),
        last > 0 && `, page ${page + 1} of ${last + 1}`,
      ),
      page > 0 && button("Earlier", () => this.#turn(page - 1)),
      page < last && [button("Later", () => this.#turn(page + 1)), button("Last", () => this.#turn(last))],
    ]);
    redraw(
      this.#rows,
      shown.map((entry) => entry.seq),
      () =>
        table(
          ["Seq", "Time", "Entry", "Node", "Attempt", "Outcome", "Cell"],
          shown.map((entry) => this.#row(entry)),
        ),
    );
  }

  #turn(page) {
    this.#page = page;
    this.#rows.scrollTop = 0;
    this.update();
  }

  #row({ seq, at, kind, node, path, attempt, outcome, cell }) {
    const link = node && button(node, () => this.#choose(path), { class: "link", "data-key": seq });
    return [seq, h("time", { title: moment(at) }, fineClock(at)), words(kind), link, attempt, outcome, cell];
  }
}
