// Numbers as people type them, with a decimal point or a decimal comma. A guess could be out by a thousand.

import { parse } from "../api.js";

const PLAIN = /^(?<whole>\d*)(?:[.,](?<part>\d*))?(?<power>e[+-]?\d{1,3})?$/i;
const GROUPED =
  /^(?<whole>[1-9]\d{0,2}(?<gap>[.,' ’])(?:\d{2,3}\k<gap>)*\d{3})(?:(?!\k<gap>)[.,](?<part>\d+))?$/;
const TWO_READINGS = /^-?[1-9]\d{0,2}[.,]\d{3}$/;

/** Throws if it is no number. If it could be two, `readings` have words and text for each. */
export function typedNumber(typed) {
  const text = typed.normalize("NFKC").trim().replace("−", "-").replace(/^\+/, "");
  if (TWO_READINGS.test(text)) {
    const [whole, below] = [text.replace(/[.,]/, ""), parseInt(text)];
    const between = `between ${below} and ${below + Math.sign(below)}`;
    const readings = [
      [`${whole}, a whole number`, whole],
      [`${text}, ${text.endsWith("000") ? `which is ${below}` : between}`, `${text}0`],
    ];
    throw Object.assign(new Error("can be read in two ways. Choose the one that you mean"), { readings });
  }
  const unsigned = text.replace(/^-/, "");
  const { whole, part, power = "" } = (PLAIN.exec(unsigned) ?? GROUPED.exec(unsigned))?.groups ?? {};
  if (!whole && !part) throw new Error("must be a number, such as 1200 or 1200.50");
  const digits = BigInt(whole.replace(/\D/g, ""));
  return parse(`${text === unsigned ? "" : "-"}${digits}${part ? `.${part}` : ""}${power}`);
}

/** Text that `typedNumber`, and a person who writes 1.125 for 1125, read as this number. */
export function numberText(value) {
  const text = JSON.stringify(value);
  return TWO_READINGS.test(text) ? `${text}0` : text;
}
