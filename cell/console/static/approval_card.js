// One approval: what it asks, the votes so far, the person's ballot and, in its place, what came of it.

import { actionForm } from "./actions.js";
import * as api from "./api.js";
import { h, redraw } from "./dom.js";
import { asText, count, moment } from "./format.js";
import { Draft } from "./forms/drafts.js";
import { schemaForm } from "./forms/schema_form.js";
import { readable } from "./readable.js";
import { facts, field, runLink, time, toast } from "./widgets.js";

const LONGEST_COMMENT = 10_000;
const GONE = "This no longer waits for your vote.";
const UNANSWERED =
  "no answer came back. If your vote counted, this card will say so. If not, press again: it cannot count twice";
const NEEDS_SIGNATURE =
  "This needs your signature, which cannot be made in a browser. Vote in the program that holds your " +
  "personal key. If you have none, ask an admin, and give them this run:";
const WITHHELD =
  "This waits for you, but is too confidential to be shown at this address. Ask an admin for another.";

export function nameOfCard({ run, node, attempt, shown }) {
  return [run, node, attempt, shown];
}

export class ApprovalCard {
  /** It takes no vote from this person. */
  settled = false;
  /** Nothing more will happen to it. */
  closed = false;
  #approval;
  #draft;
  #tally = h("div", { class: "tally", role: "status" });
  #pressed = false;
  #gone = false;
  #changed;

  /** The approval with a card's name, as it stands. Null if it can no longer be seen. */
  static async load([run, node, attempt, shown], signal) {
    if (!shown) return null;
    try {
      return await api.get(api.ofRun(run, "approval"), { node, attempt, shown }, signal);
    } catch (error) {
      if ([404, 409, 421].includes(error.status)) return null;
      throw error;
    }
  }

  constructor(approval, changed) {
    this.#approval = approval;
    this.#changed = changed;
    this.#draft = new Draft("approval", ...nameOfCard(approval));
    this.title = asText(approval.title ?? (approval.node || approval.workflow));
    this.element = h(
      "article",
      { class: "card stack", "aria-label": this.title, tabindex: -1 },
      h("h2", {}, this.title),
      about(approval),
      approval.description !== null && h("p", { class: "prose" }, readable(approval.description)),
      approval.show !== null && h("div", { class: "shown" }, readable(approval.show)),
      this.#ballot(),
    );
  }

  async reload(signal) {
    const approval = await ApprovalCard.load(nameOfCard(this.#approval), signal);
    if (approval) return this.update(approval);
    // Nothing says any more how the votes stand, as after an erasure.
    this.#tally.style.visibility = "hidden";
    this.#gone ||= !this.settled;
    if (!this.settled) this.#settle("idle", GONE);
    this.closed = true;
  }

  update(approval) {
    // Answers can overtake each other, and an approval never goes back.
    if (this.closed || approval.votes.length < this.#approval.votes.length) return;
    this.#approval = approval;
    this.closed = approval.status !== "open";
    const { votes, status } = approval;
    const own = votes.find(isOwn);
    if (own || this.closed) this.#settle(...outcome(approval, own, this.#pressed));
    if (!approval.withheld) redraw(this.#tally, [votes, status], () => tally(approval, this.settled));
  }

  #ballot() {
    const { withheld, proof, run, form: schema } = this.#approval;
    if (withheld) return h("div", { class: "buttons" }, hint(WITHHELD));
    if (proof === "signature") {
      return [this.#tally, h("div", { class: "buttons" }, hint(NEEDS_SIGNATURE, " ", h("code", {}, run)))];
    }
    const form = schema !== null && schemaForm(schema, "Answers", this.#draft);
    const comment = this.#draft.bind("comment", h("textarea", { rows: 2, maxlength: LONGEST_COMMENT }), "");
    const buttons = [
      // The first button of a form is what Enter in a field presses. A disabled one keeps that from voting.
      h("button", { disabled: true, hidden: true }),
      h("button", { class: "primary", value: "approved" }, "Approve"),
      h("button", { class: "danger", value: "rejected" }, "Reject"),
    ];
    const controls = [form?.element, field("Comment", comment), this.#tally];
    const element = actionForm(controls, buttons, ({ value: vote }) => {
      const send = (answers) => this.#vote({ vote, comment: comment.value, answers });
      return form && vote === "approved" ? form.submit(send) : send(null);
    });
    element.noValidate = true;
    return element;
  }

  async #vote(ballot) {
    const { run, node, attempt, shown } = this.#approval;
    this.#pressed = true;
    this.#draft.set("comment", ballot.comment); // So that the card comes back, if the page is left meanwhile.
    try {
      await api.post(api.ofRun(run, "votes"), { ...ballot, node, attempt, shown });
      this.closed = false; // What was learned meanwhile may lack this vote.
      this.#settle(ballot.vote === "approved" ? "good" : "bad", `You ${ballot.vote} this.`);
      toast(`You ${ballot.vote}: ${this.title}`);
    } catch (error) {
      if (!error.misfits) await this.reload().catch(() => {});
      if (this.#gone && !error.passing) this.#settle("wait", `${GONE} Your vote was not counted.`);
      if (!this.settled) throw error.passing && error.status !== 429 ? new Error(UNANSWERED) : error;
    } finally {
      this.#changed();
    }
  }

  /** The card keeps its height, so that no other card moves under a person's hand, and what was typed. */
  #settle(tone, text) {
    const { element } = this;
    if (!this.settled) {
      if (element.isConnected) element.style.minHeight = `${element.getBoundingClientRect().height}px`;
      if (element.contains(document.activeElement)) element.focus({ preventScroll: true });
      element.classList.add("settled");
      for (const control of element.querySelectorAll("form :is(input, select, button)"))
        control.disabled = true;
      for (const area of element.querySelectorAll("textarea")) area.readOnly = true;
      this.#draft.discard();
      this.settled = true;
    }
    const said = () => h("p", { class: "outcome", "data-tone": tone }, text);
    redraw(element.querySelector(".buttons"), text, said);
  }
}

function about(approval) {
  const pairs = [
    ["Workflow", api.may("read") ? runLink(approval.run, approval.workflow) : approval.workflow],
    ["Label", approval.label],
    // The items of a fan-out, and an agent's calls, may have one title.
    ["Step", approval.title !== null && approval.node.includes("[") && approval.node],
    ["Started by", approval.initiator],
    ["Rerun by", approval.rerun_by.join(", ")],
    ["Started", time(approval.started)],
    ["Open until", approval.deadline && time(approval.deadline)],
  ];
  return facts(pairs, "strip");
}

function tally({ votes, needed, status }, settled) {
  const approvals = votes.filter((each) => each.vote === "approved").length;
  const next = needed - approvals === 1 ? " Yours would be the last." : " One rejection ends it.";
  const line = (each) => h("li", {}, `${who(each)} ${each.vote}`, each.comment && `: “${each.comment}”`);
  return [
    h("strong", {}, `${approvals} of ${count(needed, "approval")}.`, status === "open" && !settled && next),
    // The newest is first, since a rejection is always the newest.
    h("ul", { class: "votes" }, votes.length ? votes.toReversed().map(line) : h("li", {}, "No votes")),
  ];
}

/** Its tone and its words. */
function outcome({ status, votes, needed, ended }, own, pressed) {
  const [last, at] = [votes.at(-1), ended && moment(ended)];
  if (status === "open") return ["good", `You approved this. It needs ${needed - votes.length} more.`];
  if (own && own === last && ["approved", "rejected"].includes(status)) {
    return status === "approved"
      ? ["good", "You approved this. It is decided."]
      : ["bad", "You rejected this."];
  }
  const [tone, text] = {
    approved: ["good", `${last?.voter} gave the last approval.`],
    rejected: ["bad", `${last?.voter} rejected this.`],
    timed_out: ["wait", `This timed out, ${at}.`],
    cancelled: ["idle", "The run was cancelled."],
    withdrawn: ["idle", "The run no longer asks for this."],
  }[status];
  if (own) return [tone, `${text} You had approved it.`];
  return pressed ? ["wait", `${text} Your vote was not counted.`] : [tone, text];
}

function hint(...text) {
  return h("p", { class: "notice", "data-tone": "wait" }, text);
}

function isOwn(vote) {
  return vote.voter === api.person();
}

function who(vote) {
  return isOwn(vote) ? "You" : vote.voter;
}
