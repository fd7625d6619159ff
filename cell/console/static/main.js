// Signs in, and shows the screen that the address names.

import { guardDoubleClicks } from "./actions.js";
import * as api from "./api.js";
import { h } from "./dom.js";
import { current } from "./routes.js";
import { adminLogScreen } from "./screens/admin_log.js";
import { approvalsScreen } from "./screens/approvals.js";
import { cellsScreen } from "./screens/cells.js";
import { incidentsScreen } from "./screens/incidents.js";
import { runScreen } from "./screens/run.js";
import { runsScreen } from "./screens/runs.js";
import { schedulesScreen } from "./screens/schedules.js";
import { workflowScreen } from "./screens/workflow.js";
import { workflowsScreen } from "./screens/workflows.js";
import { empty, problem } from "./widgets.js";

const SCREENS = new Map([
  ["runs", runsScreen],
  ["approvals", approvalsScreen],
  ["incidents", incidentsScreen],
  ["workflows", (place) => (place.query.name ? workflowScreen(place) : workflowsScreen(place))],
  ["schedules", schedulesScreen],
  ["cells", cellsScreen],
  ["admin-log", adminLogScreen],
]);

const main = document.querySelector("main");
let visit = new AbortController();

function unknownScreen() {
  return [h("h1", {}, "No such page"), empty("Choose a screen above.")];
}

/** A screen gives its elements at once. All that it starts must end with `signal`. */
function show() {
  visit.abort();
  visit = new AbortController();
  const { screen: named, id, query } = current();
  const screen = named || (api.may("read") ? "runs" : "approvals");
  const draw = screen === "runs" && id ? runScreen : (SCREENS.get(screen) ?? unknownScreen);
  main.replaceChildren(...draw({ id, query, signal: visit.signal }));
  document.title = `${main.querySelector("h1").textContent} · cellmesh`;
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === `#/${screen}` ? "page" : null;
  }
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

try {
  const me = await api.signIn();
  document.getElementById("person").textContent =
    me.tenant === "default" ? me.person : `${me.person} (${me.tenant})`;
  for (const link of document.querySelectorAll("[data-scope]")) {
    link.hidden = !link.dataset.scope.split(" ").some(api.may);
  }
  guardDoubleClicks();
  addEventListener("hashchange", show);
  show();
} catch (error) {
  main.replaceChildren(problem(error));
}
