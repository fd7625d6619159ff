// The cell's verdict on a run.

import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { capital, count, moment } from "../format.js";
import { badge, facts, note, problem, tone } from "../widgets.js";

const MEANINGS = {
  complete: "Every signature holds, and every decision follows from the document.",
  valid_so_far: "All is in order so far, but the journal is not sealed yet.",
  redacted: "Every signature holds. Some payloads were redacted, so not every decision could be replayed.",
  mocked: "All is in order, but the run was a test, with mocks or a moved clock.",
  invalid: "The journal breaks a rule.",
  untrusted_key: "The journal rests on a key that the mesh's root does not vouch for.",
};

/** A verdict is of the journal as it was. One that the run has gone past is taken away, and made anew at its end. */
export class Verdict {
  #feed;
  /** The length of the journal when it was asked for. */
  #seen = null;
  element = h("div", { "aria-live": "polite" });

  constructor(feed) {
    this.#feed = feed;
  }

  async ask() {
    const [{ element }, { id, history }] = [this, this.#feed];
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    this.#seen = history.entries.length;
    redraw(element, "busy", () => note("busy", "Replaying the journal…"));
    try {
      const found = await api.get(api.ofRun(id, "verdict"));
      redraw(element, found, () => report(id, found));
    } catch (error) {
      this.#seen = null;
      redraw(element, error.message, () => problem(error));
    }
    element.ariaBusy = null;
    this.update();
  }

  update() {
    const { run, history } = this.#feed;
    if (this.element.ariaBusy || this.#seen === null || this.#seen === history.entries.length) return;
    if (run.ended) return this.ask();
    const text = "The run has gone on since it was verified. It will be verified again when it ends.";
    redraw(this.element, "stale", () => note("wait", text));
  }
}

function report(run, found) {
  const bundle = h("a", { href: api.ofRun(run, "bundle"), download: `${run}.bundle` }, "download the bundle");
  const pairs = [
    ["Checked", moment(Date.now())],
    ["Passed", `${count(found.entries, "entry", "entries")} in ${count(found.runs, "run")}`],
    ["Signed by", found.signers.join(", ")],
    ["Receipts and signed votes of", found.provers.join(", ")],
    ["Ledger", found.anchored ? "anchored in a checkpoint" : "not anchored"],
    ["Not replayed", found.unchecked > 0 && count(found.unchecked, "decision")],
  ];
  return h(
    "section",
    { class: "card stack verdict", "data-tone": tone(found.verdict), "aria-label": "Verdict" },
    h("div", { class: "heading" }, h("h2", {}, "Verdict"), badge(found.verdict), MEANINGS[found.verdict]),
    found.problem && h("p", {}, capital(found.problem)),
    facts(pairs, "strip"),
    found.on_word.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, "What rests on the coordinator's word"),
        h(
          "ul",
          {},
          found.on_word.map((text) => h("li", {}, text)),
        ),
      ),
    h(
      "small",
      {},
      "A cell made this check. To trust no cell, ",
      bundle,
      " and run ",
      h("code", {}, "cellmesh verify"),
      ".",
    ),
  );
}
