// The entries of one step, or of the run itself, in words and with their payloads.

import { h } from "../dom.js";
import { capital, clock, count, words } from "../format.js";
import { code, runLink } from "../widgets.js";
import { decision } from "./placement.js";

const TOLD = 100;
const SAYINGS = {
  start: ({ cell }) => `Started on ${cell}`,
  takeover: ({ cell, epoch }) => `Taken up by ${cell}, in epoch ${epoch}`,
  intent: ({ attempt }) => `Attempt ${attempt}`,
  executing: ({ cell, detail }) =>
    detail?.mock ? "Mocked" : detail?.reused ? "Not run: the result is reused" : `Began on ${cell}`,
  completed: ({ outcome }) => (outcome === "ok" ? "Completed" : `Completed: ${outcome}`),
  failed: ({ outcome, detail }) => `Failed: ${outcome}${detail?.fault ? ` (${detail.fault})` : ""}`,
  timer: ({ detail }) => `Timer: ${detail.for}`,
  waiting: ({ detail }) => `Waits for a ${detail.for === "link" ? "signal" : detail.for}`,
  vote: ({ outcome, detail }) => `${detail.voter} ${outcome} (proof: ${detail.scheme})`,
  child: ({ detail }) => (detail.remote ? `Child run on the mesh ${detail.remote}` : "Child run"),
  held: () => "Held for an operator",
  operator: ({ outcome, detail }) => `${detail?.by ?? "An operator"} chose ${words(outcome)}`,
  pause: ({ detail }) => `${detail?.by ?? "An operator"} paused the run`,
  resume: ({ detail }) => `${detail?.by ?? "An operator"} resumed the run`,
  cancel: ({ detail }) => (detail?.by ? `${detail.by} cancelled the run` : "Cancelled"),
  migrate: ({ detail }) =>
    `${detail.by ?? detail.caller ?? "An admin"} migrated the run to ${detail.workflow} (${detail.digest.slice(0, 12)})`,
  zone: () => "Noted the rules of a time zone",
  substitutes: () => "Given results that take the place of steps",
  seal: ({ outcome }) => `Sealed: ${outcome}`,
};
const TONES = {
  completed: "good",
  failed: "bad",
  faulted: "bad",
  held: "held",
  waiting: "wait",
  vote: "busy",
};
const PAYLOAD_NAMES = {
  start: "Input",
  intent: "Input",
  completed: "Output",
  failed: "Error",
  seal: "Result",
};

export function stepHistory(entries, payloads) {
  const item = (entry, at, told) =>
    h(
      "li",
      { "data-tone": TONES[entry.kind] ?? "idle" },
      h(
        "div",
        { class: "line" },
        h("strong", {}, saying(entry, told[at - 1])),
        h("time", { title: entry.time }, clock(entry.at)),
      ),
      entry.kind === "executing" && entry.detail?.lease !== undefined && h("small", {}, decision(entry)),
      entry.kind === "executing" &&
        entry.detail?.reused &&
        h("small", {}, "From ", runLink(entry.detail.reused)),
      payloads.has(entry.seq) && payload(payloads.get(entry.seq)),
    );
  const earlier = entries.length - TOLD;
  return [
    earlier > 0 && h("small", {}, `The journal has ${count(earlier, "earlier entry", "earlier entries")}.`),
    h("ol", { class: "step-history" }, entries.slice(-TOLD).map(item)),
  ];
}

function saying(entry, previous) {
  if (entry.kind === "failed" && previous?.kind === "intent") return `Not run: ${entry.outcome}`;
  return (
    SAYINGS[entry.kind]?.(entry) ?? capital(words(entry.kind)) + (entry.outcome ? `: ${entry.outcome}` : "")
  );
}

function payload({ kind, text, cut }) {
  const name = PAYLOAD_NAMES[kind] ?? "Payload";
  if (text === "null") return null;
  if (text === null) return h("small", {}, `${name}: redacted`);
  return h(
    "details",
    { open: kind !== "waiting" && kind !== "substitutes" },
    h("summary", {}, name, cut && " (its beginning: the bundle has it all)"),
    code(kind === "failed" && !cut ? errorText(text) : text),
  );
}

/** An error that has only its message and types is shown without the quotes and escapes of JSON. */
function errorText(text) {
  const { error, types, ...more } = JSON.parse(text);
  return typeof error === "string" && !Object.keys(more).length ? error : text;
}
