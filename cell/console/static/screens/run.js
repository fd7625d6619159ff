// One run, live: what it waits for, a view of it, and the step that is chosen.

import { h, redraw } from "../dom.js";
import { capital } from "../format.js";
import { runAddress, stepFrom } from "../routes.js";
import { Feed } from "../run/feed.js";
import { GraphView } from "../run/graph.js";
import { Header } from "../run/header.js";
import { JournalView } from "../run/journal.js";
import { Panel } from "../run/panel.js";
import { TimelineView } from "../run/timeline.js";
import { STACKED } from "../run/viewport.js";
import { waits } from "../run/waits.js";
import { button } from "../widgets.js";

export function runScreen({ id, query, signal }) {
  const notice = h("div", {});
  const feed = new Feed(id, signal, notice, update);
  const header = new Header(feed);
  const views = new Map([
    ["graph", new GraphView(feed, choose, signal)],
    ["timeline", new TimelineView(feed, choose)],
    ["journal", new JournalView(feed, choose)],
  ]);
  const panel = new Panel(feed, choose, enter, signal);
  const place = { view: views.has(query.view) ? query.view : "graph", step: stepFrom(query.step) };
  const [waiting, tabs] = [h("div", {}), h("div", { class: "tabs", role: "group", "aria-label": "View" })];
  const stage = h(
    "section",
    { class: "stage" },
    tabs,
    [...views.values()].map((view) => view.element),
  );
  const body = h("div", { class: "run", hidden: true }, stage, panel.element);

  function choose(step, reveal = true) {
    if (!step) leavePanel();
    go({ step });
    if (reveal) bringUp(step ? panel.element : stage);
  }

  function enter(path) {
    views.get("graph").enter(path);
    go({ view: "graph" });
    bringUp(stage);
  }

  /** The focus goes back to the step that was open, or else to the view's tab. */
  function leavePanel() {
    const chosen = views.get(place.view).element.querySelector("[aria-current]");
    (chosen ?? tabs.querySelector("[aria-pressed=true]")).focus({ preventScroll: true });
  }

  function go(change) {
    history.replaceState(null, "", runAddress(id, Object.assign(place, change)));
    update();
  }

  function update() {
    if (!feed.run) return;
    const first = body.hidden;
    body.hidden = false;
    body.classList.toggle("chosen-step", Boolean(place.step));
    header.update();
    redraw(waiting, feed.waits(), () => waits(feed, choose));
    redraw(tabs, place.view, () =>
      [...views.keys()].map((view) =>
        button(capital(view), () => go({ view }), { "aria-pressed": String(view === place.view) }),
      ),
    );
    for (const [name, view] of views) view.element.hidden = name !== place.view;
    views.get(place.view).update(place.step);
    panel.update(place.step);
    if (first && place.step) bringUp(panel.element);
  }

  return [header.element, notice, waiting, body];
}

function bringUp(element) {
  if (STACKED.matches) element.scrollIntoView();
}
