// An agent's conversation as it is written, with what it has cost and the calls that are pending.

import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { asText, capital, count, pathText, usageText } from "../format.js";
import { latest } from "../polling.js";
import { badge, button, code, note } from "../widgets.js";
import { keyOf } from "./history.js";
import { reason, remedy } from "./waits.js";

export class Conversation {
  #feed;
  #choose;
  #load;
  #step = null;
  #transcript = null;
  #notice = h("div", {});
  #title = h("h3", {});
  #said = h("div", { class: "stack" });
  #writing = h("div", {});
  #talk = h("div", { class: "talk stack", tabindex: 0 }, this.#said, this.#writing);
  #pending = h("div", { class: "stack" });
  element = h("section", { class: "stack", "aria-label": "Conversation" }, [
    this.#title,
    this.#notice,
    this.#talk,
    this.#pending,
  ]);

  constructor(feed, choose, signal) {
    this.#feed = feed;
    this.#choose = choose;
    this.#load = latest(signal, this.#notice);
  }

  /** It is hidden unless the step has asked a model. */
  update(step) {
    const feed = this.#feed;
    const turns = step && !feed.nodeAt(step.path)?.body ? step.inner.filter(isTurn) : [];
    if (step !== this.#step) this.#transcript = null;
    this.#step = step;
    this.element.hidden = !turns.length;
    feed.wantReplies(turns.length > 0);
    const entries = turns.flatMap((turn) => turn.entries);
    this.#load([step?.path, entries.length], async (signal) => {
      if (!turns.length) return;
      this.#transcript = await api.get(
        api.ofRun(feed.id, "transcript"),
        { node: pathText(step.path) },
        signal,
      );
      this.update(this.#step);
    });
    if (turns.length) this.#draw(step, turns, entries);
  }

  #draw(step, turns, entries) {
    const [feed, box, transcript] = [this.#feed, this.#talk, this.#transcript];
    const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
    const spent = usageText(entries.flatMap((entry) => entry.detail?.usage ?? []));
    const about = [count(turns.length, "turn"), spent].filter(Boolean).join(", ");
    redraw(this.#title, about, () => ["Conversation", h("small", {}, about)]);
    redraw(this.#said, transcript, () => transcript && said(transcript));
    const awaited = turns.find((turn) => turn.node === transcript?.awaited);
    const text = feed.replies.get(awaited?.node) ?? (awaited?.state === "running" ? "" : null);
    redraw(this.#writing, text, () => text !== null && message({ role: "assistant", text, calls: [] }, true));
    const pending = step.inner
      .filter((each) => !isTurn(each))
      .flatMap((each) => feed.standing(each.path) ?? []);
    redraw(this.#pending, pending, () => pending.length > 0 && this.#calls(pending));
    if (atEnd) box.scrollTop = box.scrollHeight;
  }

  #calls(pending) {
    const row = (step) => {
      const { call, arguments: given } = step.shown?.show ?? {};
      const open = () => this.#choose(step.path);
      return h(
        "li",
        { class: "stack" },
        h(
          "div",
          { class: "buttons" },
          badge(step.state),
          button(call ?? step.node, open, { class: "link", "data-key": keyOf(step.path) }),
        ),
        call && code(asText(given)),
        h("p", {}, reason(step)),
        remedy(this.#feed, step),
      );
    };
    const title = "Pending calls";
    return [h("h3", {}, title), h("ul", { class: "pending", "aria-label": title }, pending.map(row))];
  }
}

function isTurn({ path }) {
  return path.at(-1)[0] === "model";
}

function said({ messages, earlier, redacted }) {
  return [
    earlier > 0 && h("small", {}, `The bundle has ${count(earlier, "earlier message")}.`),
    messages.map((each) => message(each)),
    redacted && note("wait", "The last turn was redacted, in whole or in part."),
  ];
}

function message({ role, text, calls }, writing = false) {
  return h(
    "div",
    { class: "message", "data-role": role, "aria-busy": writing && "true" },
    h("small", {}, role === "tool" ? "Result" : capital(role), writing && " is writing…"),
    text && h("p", { class: "prose" }, text),
    calls.map((call) => code(`${call.name}(${call.arguments})`)),
  );
}
