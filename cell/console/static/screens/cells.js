// The live cells, with their load and leases.

import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { count } from "../format.js";
import { poll } from "../polling.js";
import { loadUnplaced, unplacedSteps } from "../unplaced.js";
import { badge, empty, facts } from "../widgets.js";

export function cellsScreen({ signal }) {
  const [notice, stranded, list] = [h("div", {}), h("div", {}), h("div", { class: "cards" })];
  poll(signal, notice, async () => {
    const cells = await api.get("/v1/cells", {}, signal);
    redraw(list, cells, () => (cells.length ? cells.map(card) : empty("No cell holds a lease.")));
    if (!api.may("read")) return;
    const unplaced = await loadUnplaced(signal);
    redraw(stranded, unplaced, () => unplacedSteps(unplaced));
  });
  return [h("h1", {}, "Cells"), notice, stranded, list];
}

function card(cell) {
  const state = cell.url === null ? "embedded" : cell.draining ? "draining" : "ready";
  const load = `${cell.busy} of ${count(cell.slots, "slot")} busy`;
  const share = { width: `${100 * Math.min(cell.busy / cell.slots, 1)}%` };
  return h(
    "article",
    { class: "card stack", "aria-label": cell.name },
    h("div", { class: "heading" }, h("h2", {}, cell.name), badge(state)),
    h("div", {}, h("div", { class: "meter" }, h("div", { style: share })), h("small", {}, load)),
    facts([
      ["Coordinates", count(cell.runs, "run")],
      ["Lease", h("code", {}, cell.lease)],
      ["Address", cell.url],
      ["Clearance", cell.clearance],
      ["Topology", chips(Object.entries(cell.topology).map((pair) => pair.join("=")))],
      ["GPU", cell.gpu && "yes"],
      ["Cost", String(cell.cost)],
      ["Models", chips(cell.models)],
      ["Data", chips(cell.data)],
      ["Offers", chips(cell.offers.toSorted((a, b) => isService(a) - isService(b)))],
    ]),
  );
}

/** Every cell has the services, so they come after what sets this one apart. */
function isService(offer) {
  return offer.startsWith("service:");
}

function chips(names) {
  return (
    names.length > 0 &&
    h(
      "div",
      { class: "chips" },
      names.map((name) => h("span", { class: "chip" }, name)),
    )
  );
}
