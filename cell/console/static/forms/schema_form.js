// Controls from a JSON Schema. They only turn what is typed into values: the cell judges those.
//
// A control is `element`, and `read(path, reading)`, which gives its value, or undefined if it is empty.

import { isMap, parse } from "../api.js";
import { fill, h } from "../dom.js";
import { nameOf } from "../format.js";
import { button, field } from "../widgets.js";
import { Mark, Reading } from "./marks.js";
import { momentText, timeText, typedMoment, typedTime, zoneHint } from "./moments.js";
import { numberText, typedNumber } from "./numbers.js";
import { choicesOf, hasFields, resolved } from "./schemas.js";

const LONGEST_LINE = 200;
/** Groups share this out among their fields, so a schema that refers to itself comes to an end. */
const ROOM = 100_000;
const TEXT = { input: { type: "text" }, typed: String, text: String };
const NUMBER = { input: { type: "text" }, typed: typedNumber, text: numberText };
const FORMATS = new Map([
  ["date", { ...TEXT, input: { type: "date" } }],
  ["date-time", { input: { type: "datetime-local" }, typed: typedMoment, text: momentText, hint: zoneHint }],
  ["time", { input: { type: "time" }, typed: typedTime, text: timeText, hint: zoneHint }],
  ["email", { ...TEXT, input: { type: "email" } }],
  ["uri", { ...TEXT, input: { type: "url" } }],
]);

/** Gives `element` and `submit(send)`, which gives `send` the answers and marks the fields that are refused. */
export function schemaForm(root, label, draft) {
  const top = control(root, { root, draft, label, key: "answers", required: true, room: ROOM, top: true });
  async function submit(send) {
    const reading = new Reading();
    const answers = top.read([], reading);
    reading.check();
    try {
      return await send(answers ?? null);
    } catch (error) {
      for (const { path, message } of error.misfits ?? []) reading.blame(path, message);
      reading.check();
      throw error;
    }
  }
  return { element: top.element, submit };
}

/** `at` says where the control stands: its label, its key in the draft, and the value that it begins with. */
function control(given, place) {
  const { nullable, ...schema } = resolved(given, place.root);
  const at = {
    ...place,
    label: place.item || place.top ? place.label : (schema.title ?? place.label),
    nullable,
    required: place.required && !nullable,
    initial: place.initial ?? schema.default ?? undefined,
  };
  const { element, read } = kindOf(schema, at)(schema, at);
  // What is left out would be given its default, whatever the person meant by emptying it.
  const nothing = nullable && (place.required || at.initial !== undefined) ? null : undefined;
  return { element, read: (path, reading) => orElse(read(path, reading), nothing) };
}

function kindOf(schema, at) {
  if (hasFields(schema)) return at.room < 1 ? json : group;
  if (choicesOf(schema)) return choice;
  if (schema.type === "boolean") return boolean;
  if (schema.type === "string") return text;
  if (schema.type === "number" || schema.type === "integer") return number;
  if (schema.type !== "array" || !schema.items || schema.prefixItems || at.room < 1) return json;
  const choices = choicesOf(resolved(schema.items, at.root));
  return choices?.every((each) => "const" in each) ? several : list;
}

/** One that may be left out has a box to tick, and no fields until then. */
function group(schema, at) {
  const entries = Object.entries(schema.properties);
  const fields = h("div", { class: "stack" });
  let parts = null;
  function open() {
    parts ??= entries.map(([name, inner]) => {
      const required = Boolean(schema.required?.includes(name));
      const initial = isMap(at.initial) && Object.hasOwn(at.initial, name) ? at.initial[name] : undefined;
      return [
        name,
        control(inner, inside(at, name, entries.length, { label: nameOf(name), required, initial })),
      ];
    });
    fill(fields, box?.checked === false ? null : parts.map(([, part]) => part.element));
  }
  const optional = !at.top && (at.nullable || (!at.required && at.initial === undefined));
  const box = optional ? h("input", { type: "checkbox", onchange: open }) : null;
  if (box) at.draft.bind(at.key, box, at.initial !== undefined);
  if (box?.checked !== false) open();
  return fieldset(schema, { ...at, legend: box && tick(box, at.label) }, fields, (path, reading) => {
    if (box?.checked === false) return undefined;
    const answers = parts.map(([name, part]) => [name, part.read([...path, name], reading)]);
    return Object.fromEntries(answers.filter(([, value]) => value !== undefined));
  });
}

/** One of several values or, where an alternative is more than a value, of several controls. */
function choice(schema, at, choices = choicesOf(schema)) {
  const options = choices.map((each, number) => h("option", { value: number }, each.title));
  const usual = choices.findIndex((each) => "const" in each && isSame(each.const, at.initial));
  const none = (usual < 0 || at.nullable) && h("option", { value: "" }, "Choose…");
  const select = h("select", { required: at.required, onchange: show }, none, options);
  const isFixed = at.required && choices.length === 1 && typeof choices[0].const === "string";
  at.draft.bind(at.key, select, isFixed ? 0 : usual < 0 ? "" : usual);
  const more = h("div", {});
  let part = null;
  function show() {
    const chosen = choices[select.value];
    const place = inside(at, select.value, 1, { label: chosen?.title, required: true });
    part = chosen && !("const" in chosen) ? control(chosen, place) : null;
    fill(more, part?.element);
  }
  show();
  const { element, read } = labelled(schema, at, select, (number) => choices[number].const);
  return { element: [element, more], read: (...where) => orElse(read(...where), part?.read(...where)) };
}

function boolean(schema, at) {
  if (!at.required && at.initial === undefined) {
    return choice(schema, at, choicesOf({ enum: [true, false] }));
  }
  const box = at.draft.bind(at.key, h("input", { type: "checkbox" }), at.initial === true);
  const mark = new Mark(at.label, box, schema.description);
  return {
    element: h("div", { class: "marked" }, tick(box, at.label), mark.notes),
    read: (path, reading) => reading.at(path, mark, () => box.checked),
  };
}

function text(schema, at) {
  const kind = FORMATS.get(schema.format) ?? TEXT;
  const isLong = kind === TEXT && (schema.maxLength > LONGEST_LINE || `${at.initial}`.includes("\n"));
  const input = isLong ? h("textarea", { rows: 3 }) : h("input", kind.input);
  const emptied = kind === TEXT && at.initial !== undefined && !at.nullable ? "" : undefined;
  return typedInto(input, kind, schema, { ...at, emptied });
}

/** Not of `type=number`: a browser drops or misreads the marks that its language does not use. */
function number(schema, at) {
  // A phone's pad of digits has no minus.
  const inputmode = (schema.minimum ?? schema.exclusiveMinimum) >= 0 && "decimal";
  return typedInto(h("input", { ...NUMBER.input, inputmode, autocomplete: "off" }), NUMBER, schema, at);
}

function json(schema, at) {
  function typed(value) {
    try {
      return parse(value);
    } catch (error) {
      throw new Error(`is not JSON: ${error.message}`);
    }
  }
  const area = h("textarea", { class: "json", rows: 3, spellcheck: "false" });
  const kind = { typed, text: (value) => JSON.stringify(value, null, 2) };
  return typedInto(area, kind, schema, {
    ...at,
    label: `${at.label}, as JSON`,
    required: at.required && !at.top,
  });
}

function several(schema, at) {
  const choices = choicesOf(resolved(schema.items, at.root));
  const boxes = choices.map((each, number) => {
    const usual = Array.isArray(at.initial) && at.initial.some((value) => isSame(value, each.const));
    return at.draft.bind(`${at.key}/${number}`, h("input", { type: "checkbox" }), usual);
  });
  const ticks = boxes.map((box, number) => tick(box, choices[number].title));
  const ticked = () => choices.filter((each, number) => boxes[number].checked).map((each) => each.const);
  return fieldset(schema, at, ticks, () => unlessEmpty(ticked(), at));
}

/** A row for each item. The draft knows a row by a number that stays when rows above it are removed. */
function list(schema, at) {
  const usual = Array.isArray(at.initial) ? at.initial : [];
  const [rows, lines] = [new Map(), h("div", { class: "stack" })];
  const adder = button(`Add to ${at.label}`, () => {
    const id = at.draft.get(`${at.key}/next`) ?? usual.length;
    at.draft.set(`${at.key}/next`, id + 1);
    add(id).querySelector("input, select, textarea, button").focus();
    at.draft.set(at.key, [...rows.keys()]);
  });
  function add(id) {
    const label = `${at.label} ${id + 1}`;
    const place = inside(at, id, usual.length, { label, required: true, initial: usual[id], item: true });
    rows.set(id, control(schema.items, place));
    function remove() {
      rows.delete(id);
      at.draft.set(at.key, [...rows.keys()]);
      line.remove();
      adder.focus();
    }
    const remover = button("Remove", remove, { "aria-label": `Remove ${label}`, "data-key": null });
    const line = h(
      "div",
      { class: "list-item" },
      h("div", { class: "stack" }, rows.get(id).element),
      remover,
    );
    return lines.appendChild(line);
  }
  for (const id of at.draft.get(at.key) ?? usual.keys()) add(id);
  return fieldset(schema, at, [lines, h("div", {}, adder)], (path, reading) => {
    const items = [...rows.values()].map((row, index) => row.read([...path, index], reading));
    return unlessEmpty(items, at);
  });
}

function typedInto(input, kind, schema, at) {
  input.required = at.required;
  const initial = at.initial === undefined ? "" : kind.text(at.initial);
  at.draft.bind(at.key, input, initial);
  const hint = [schema.description, kind.hint?.()].filter(Boolean).join(" ");
  return labelled({ description: hint }, at, input, (value) =>
    value === initial ? at.initial : kind.typed(value),
  );
}

function labelled(schema, at, input, convert) {
  const mark = new Mark(at.label, input, schema.description);
  function value() {
    if (input.validity.badInput) throw new Error("is not complete");
    if (input.value !== "") return convert(input.value);
    if (at.required || (at.initial !== undefined && at.emptied === undefined && !at.nullable)) {
      throw new Error("must be filled in");
    }
    return at.emptied;
  }
  return {
    element: h("div", { class: "marked" }, field(at.label, input), mark.notes),
    read: (path, reading) => reading.at(path, mark, value),
  };
}

function fieldset(schema, at, controls, value) {
  const element = h("fieldset", { class: at.top ? "stack bare" : "stack" });
  const mark = new Mark(at.label, element, schema.description);
  fill(element, !at.top && h("legend", {}, at.legend ?? at.label), mark.notes, controls);
  return { element, read: (path, reading) => reading.at(path, mark, () => value(path, reading)) };
}

function inside({ root, draft, key, room }, step, siblings, rest) {
  return { root, draft, key: `${key}/${JSON.stringify(step)}`, room: room / (siblings + 1), ...rest };
}

function tick(box, label) {
  return h("label", { class: "tick" }, box, label);
}

function unlessEmpty(items, at) {
  return items.length || at.required || at.initial !== undefined ? items : undefined;
}

function orElse(value, other) {
  return value === undefined ? other : value;
}

function isSame(one, other) {
  return JSON.stringify(one) === JSON.stringify(other);
}
