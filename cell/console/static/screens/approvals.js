// The approvals on which the signed-in person may vote.

import { actionForm } from "../actions.js";
import * as api from "../api.js";
import { Cards } from "../cards.js";
import { h, redraw } from "../dom.js";
import { asText, capital } from "../format.js";
import { poll } from "../polling.js";
import { schemaForm } from "../schema_form.js";
import { code, empty, facts, field, pager, runLink, time, toast } from "../widgets.js";

export function approvalsScreen({ query, signal }) {
  const [notice, foot] = [h("div", { class: "pinned" }), h("div", { class: "column" })];
  const cards = new Cards(
    (approval, settle) => card(approval, settle, refresh),
    "This no longer waits for your vote.",
  );
  async function load() {
    const { approvals, cursor } = await api.get("/v1/approvals", { cursor: query.cursor }, signal);
    const items = new Map(approvals.map((each) => [JSON.stringify([each.run, each.node, each.shown]), each]));
    return { items, cursor };
  }
  const refresh = poll(signal, notice, async () => {
    const { items, cursor } = await cards.update(load);
    redraw(foot, [items.size, cursor], () => [
      items.size === 0 && empty("Nothing waits for your vote."),
      pager("approvals", query, cursor),
    ]);
  });
  return [h("h1", {}, "My approvals"), cards.element, foot, notice];
}

function card(approval, settle, refresh) {
  const title = asText(approval.title ?? approval.node);
  const about = [
    ["Workflow", api.may("read") ? runLink(approval.run, approval.workflow) : approval.workflow],
    ["Label", approval.label],
    ["Started by", approval.initiator],
    ["Rerun by", approval.rerun_by.join(", ")],
    ["Started", time(approval.started)],
    ["Open until", approval.deadline && time(approval.deadline)],
  ];
  function voted(vote) {
    settle(vote === "approved" ? "good" : "bad", `You ${vote} this.`);
    toast(`You ${vote}: ${title}`);
    refresh();
  }
  return h(
    "article",
    { class: "card stack", "aria-label": title },
    h("h2", {}, title),
    facts(about, "strip"),
    approval.withheld
      ? [code(approval.withheld), h("div", { class: "buttons" })]
      : [subject(approval), ballot(approval, voted)],
  );
}

function subject({ description, show, why }) {
  const pairs = api.isMap(show) && Object.entries(show).map(([name, value]) => [name, asText(value) || '""']);
  return [
    description !== null && h("p", { class: "prose" }, asText(description)),
    show !== null && (pairs ? facts(pairs, "facts shown") : code(asText(show))),
    h("small", {}, `${capital(why)}.`),
  ];
}

function ballot(approval, voted) {
  const form = approval.form && schemaForm(approval.form);
  const comment = h("textarea", { rows: 2 });
  const buttons = [
    // The first button of a form is what Enter in a field presses. A disabled one keeps that from voting.
    h("button", { disabled: true, hidden: true }),
    h("button", { class: "primary", value: "approved" }, "Approve"),
    h("button", { class: "danger", value: "rejected", formnovalidate: true }, "Reject"),
  ];
  return actionForm([form?.element, field("Comment", comment)], buttons, async ({ value: vote }) => {
    const answers = form && vote === "approved" ? form.read() : null;
    const { node, shown } = approval;
    await api.post(api.ofRun(approval.run, "votes"), { vote, node, shown, comment: comment.value, answers });
    voted(vote);
  });
}
