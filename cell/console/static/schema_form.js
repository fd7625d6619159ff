// Controls from a JSON Schema. The cell judges the answers; the browser's checks only come sooner.

import { typedJson } from "./actions.js";
import { isMap } from "./api.js";
import { h } from "./dom.js";
import { asText, capital, words } from "./format.js";
import { field } from "./widgets.js";

const LONGEST_LINE = 200;
const INPUT_TYPES = new Map([
  ["date", "date"],
  ["email", "email"],
  ["uri", "url"],
]);

/** Gives `element`, and `read`, which gives the answers or throws. An empty control reads as undefined. */
export function schemaForm(schema) {
  const about = { label: "Answers", required: true };
  return hasFields(schema) ? properties(schema, about) : control(schema, about);
}

/** Whether controls for its `properties` can give all that it requires. */
function hasFields({ properties, required = [] }) {
  return isMap(properties) && required.every((name) => Object.hasOwn(properties, name));
}

function control(given, about) {
  const schema = isMap(given) ? given : {};
  const type = [schema.type]
    .flat()
    .filter((each) => each !== "null")
    .join();
  if (schema.enum || "const" in schema) return choice(schema, about, schema.enum ?? [schema.const]);
  if (type === "boolean") return boolean(schema, about);
  if (type === "string") return text(schema, about);
  if (type === "number" || type === "integer") return number(schema, about, type === "integer");
  if (type === "array" && schema.items?.enum) return several(schema, about);
  if (!hasFields(schema)) return json(schema, about);
  const { element, read } = properties(schema, about);
  return { element: group(schema, about, element), read };
}

function properties(schema, { required }) {
  const parts = Object.entries(schema.properties).map(([name, inner]) => {
    const label = inner.title ?? capital(words(name));
    return [name, control(inner, { label, required: required && Boolean(schema.required?.includes(name)) })];
  });
  function read() {
    const answers = parts
      .map(([name, part]) => [name, part.read()])
      .filter(([, value]) => value !== undefined);
    return answers.length || required ? Object.fromEntries(answers) : undefined;
  }
  return { element: parts.map(([, part]) => part.element), read };
}

function choice(schema, about, values, name = asText) {
  const usual = JSON.stringify(schema.default);
  const options = values.map((value, at) =>
    h("option", { value: at, selected: JSON.stringify(value) === usual }, name(value)),
  );
  const select = h("select", { required: about.required }, h("option", { value: "" }, "Choose…"), options);
  return labelled(schema, about, select, (at) => values[at]);
}

function boolean(schema, about) {
  if (!about.required && !("default" in schema)) {
    return choice(schema, about, [true, false], (value) => (value ? "Yes" : "No"));
  }
  const box = h("input", { type: "checkbox", checked: schema.default === true });
  const hint = schema.description && h("small", {}, schema.description);
  return { element: h("div", {}, tick(box, about.label), hint), read: () => box.checked };
}

function text(schema, about) {
  const limits = { required: about.required, minlength: schema.minLength };
  const input =
    schema.maxLength > LONGEST_LINE
      ? h("textarea", { rows: 3, ...limits })
      : h("input", { type: INPUT_TYPES.get(schema.format) ?? "text", ...limits });
  input.value = schema.default ?? "";
  return labelled(schema, about, input, (value) => value);
}

function number(schema, about, whole) {
  const limit = (value, round) => (typeof value !== "number" ? null : whole ? round(value) : value);
  const input = h("input", {
    type: "number",
    required: about.required,
    step: whole ? 1 : "any",
    min: limit(schema.minimum, Math.ceil),
    max: limit(schema.maximum, Math.floor),
  });
  input.value = "default" in schema ? asText(schema.default) : "";
  const read = (value) => (/^-?[1-9]\d*$/.test(value) ? typedJson(value, about.label) : Number(value));
  return labelled(schema, about, input, read);
}

function several(schema, about) {
  const values = schema.items.enum;
  const boxes = values.map((value) =>
    h("input", { type: "checkbox", checked: schema.default?.includes?.(value) }),
  );
  function read() {
    const ticked = values.filter((value, at) => boxes[at].checked);
    return ticked.length || about.required || "default" in schema ? ticked : undefined;
  }
  return {
    element: group(
      schema,
      about,
      boxes.map((box, at) => tick(box, asText(values[at]))),
    ),
    read,
  };
}

function json(schema, about) {
  const area = h("textarea", { class: "json", rows: 3, required: about.required, spellcheck: "false" });
  area.value = "default" in schema ? JSON.stringify(schema.default, null, 2) : "";
  const label = `${about.label}, as JSON`;
  return labelled(schema, { ...about, label }, area, (value) => typedJson(value, about.label));
}

function labelled(schema, { label }, input, convert) {
  const read = () => (input.value === "" ? undefined : convert(input.value));
  return { element: field(label, input, schema.description), read };
}

function tick(box, label) {
  return h("label", { class: "tick" }, box, label);
}

function group(schema, { label }, controls) {
  const hint = schema.description && h("small", {}, schema.description);
  return h("fieldset", { class: "stack" }, h("legend", {}, label), hint, controls);
}
