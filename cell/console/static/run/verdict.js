// The cell's verdict on a run.

import * as api from "../api.js";
import { fill, h } from "../dom.js";
import { capital, count } from "../format.js";
import { badge, facts, problem, tone } from "../widgets.js";

const MEANINGS = {
  complete: "Every signature holds, and every decision follows from the document.",
  valid_so_far: "All is in order so far, but the journal is not sealed yet.",
  redacted: "Every signature holds. Some payloads were redacted, so not every decision could be replayed.",
  mocked: "All is in order, but the run was a test, with mocks or a moved clock.",
  invalid: "The journal breaks a rule.",
  untrusted_key: "The journal rests on a key that the mesh's root does not vouch for.",
};

export async function showVerdict(parent, run) {
  if (parent.ariaBusy) return;
  parent.ariaBusy = "true";
  fill(parent, h("p", { class: "notice", "data-tone": "busy" }, "Replaying the journal…"));
  try {
    fill(parent, report(run, await api.get(api.ofRun(run, "verdict"))));
  } catch (error) {
    fill(parent, problem(error));
  }
  parent.ariaBusy = null;
}

function report(run, found) {
  const bundle = h("a", { href: api.ofRun(run, "bundle"), download: `${run}.bundle` }, "download the bundle");
  const pairs = [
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
