// Reading a JSON Schema for what a control needs of it.

import { isMap } from "../api.js";
import { asText } from "../format.js";

/**
 * With `$ref` and `allOf` merged in, and one `type`. That a value may also be null becomes `nullable`.
 * A cell refuses a schema in which these lead back to themselves.
 */
export function resolved(given, root) {
  if (!isMap(given)) return {};
  const { $ref, allOf = [], anyOf, oneOf, ...own } = given;
  const listed = (oneOf ?? anyOf ?? []).map((each) => resolved(each, root));
  const meant = listed.filter((each) => each.type !== "null" || each.title);
  // Libraries describe a decimal as a number or its text.
  const isDecimal = meant.map((each) => each.title ?? each.type).join() === "number,string";
  const others = isDecimal ? meant.slice(0, 1) : meant;
  const parts = [...($ref ? [target($ref, root)] : []), ...allOf].map((part) => resolved(part, root));
  // The title of a shared definition names a type, and not this field.
  const shared = [...parts, ...(others.length === 1 ? others : [])].map(({ title, ...part }) => part);
  const schema = [...shared, own].reduce(merged, others.length > 1 ? { oneOf: others } : {});
  const types = [schema.type ?? []].flat();
  if (types.length > 1) schema.type = types.filter((each) => each !== "null").join();
  if (meant.length < listed.length || (types.length > 1 && types.includes("null"))) schema.nullable = true;
  return { ...schema, typeTitle: parts[0]?.title };
}

/** Whether controls for its `properties` can give all that it requires. */
export function hasFields({ properties, required = [] }) {
  return isMap(properties) && required.every((name) => Object.hasOwn(properties, name));
}

/** The schemas to choose from, each with a `title`. Null if there is no choice, or one of them has no name. */
export function choicesOf(schema) {
  const values = schema.enum ?? ("const" in schema ? [schema.const] : null);
  if (values) return values.map((value) => ({ const: value, title: titleOf(value) }));
  const choices = schema.oneOf?.flatMap((each) => {
    const title = each.title ?? each.typeTitle;
    if ("const" in each) return { ...each, title: title ?? titleOf(each.const) };
    return title === undefined && each.enum ? choicesOf(each) : { ...each, title };
  });
  return choices?.every((each) => each.title !== undefined) ? choices : null;
}

function titleOf(value) {
  return value === true ? "Yes" : value === false ? "No" : value === null ? "None" : asText(value);
}

function merged(one, other) {
  const both = { ...one, ...other };
  if (one.properties && other.properties) both.properties = { ...one.properties, ...other.properties };
  if (one.required && other.required) both.required = [...one.required, ...other.required];
  return both;
}

function target(reference, root) {
  const name = decodeURIComponent(reference.slice(1));
  if (name && !name.startsWith("/")) return anchored(name, root);
  const steps = name.split("/").slice(1);
  return steps.reduce((part, step) => part?.[step.replaceAll("~1", "/").replaceAll("~0", "~")], root);
}

function anchored(name, part) {
  if (part === null || typeof part !== "object") return undefined;
  if (part.$anchor === name) return part;
  return Object.values(part).reduce((found, inner) => found ?? anchored(name, inner), undefined);
}
