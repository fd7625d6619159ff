// The approvals that ask the signed-in person. A card stays until they leave, whatever becomes of it.

import * as api from "../api.js";
import { ApprovalCard, nameOfCard } from "../approval_card.js";
import { h, redraw } from "../dom.js";
import { Draft } from "../forms/drafts.js";
import { poll } from "../polling.js";
import { empty, pager } from "../widgets.js";

export function approvalsScreen({ query, signal }) {
  const [notice, foot] = [h("div", { class: "pinned" }), h("div", { class: "column" })];
  const list = h("div", { class: "stack column" });
  const cards = new Map();
  /** Those that were begun before the person last left, and may have been decided since. */
  let begun = Draft.named("approval");

  function show(approval) {
    const key = JSON.stringify(nameOfCard(approval));
    if (!cards.has(key)) {
      cards.set(key, new ApprovalCard(approval, () => refresh()));
      list.append(cards.get(key).element);
    }
    cards.get(key).update(approval);
    return cards.get(key);
  }

  async function recall(name) {
    const approval = await ApprovalCard.load(name, signal);
    if (approval) show(approval);
    else new Draft("approval", ...name).discard();
  }

  const refresh = poll(signal, notice, async () => {
    const asked = { cursor: query.cursor, any_proof: true };
    const { approvals, cursor } = await api.get("/v1/approvals", asked, signal);
    await Promise.all(begun.map(recall));
    begun = [];
    const listed = new Set(approvals.map(show));
    const unlisted = [...cards.values()].filter((card) => !card.closed && !listed.has(card));
    await Promise.all(unlisted.map((card) => card.reload(signal)));
    const waiting = [...cards.values()].some((card) => !card.settled);
    redraw(foot, [waiting, cursor], () => [
      !waiting && !cursor && empty("Nothing waits for your vote."),
      pager("approvals", query, cursor),
    ]);
  });
  return [h("h1", {}, "My approvals"), list, foot, notice];
}
