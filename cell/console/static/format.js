// Values as people read them.

const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const FINE_CLOCK = new Intl.DateTimeFormat(undefined, {
  hour: "numeric",
  minute: "numeric",
  second: "numeric",
  fractionalSecondDigits: 3,
});
/** They reorder the text around them, or cannot be seen. Joiners and direction marks are part of scripts. */
const DECEPTIVE = /[\0-\b\v\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/gu;

export function moment(time) {
  return MOMENT.format(new Date(time));
}

export function clock(time) {
  return CLOCK.format(new Date(time));
}

export function fineClock(time) {
  return FINE_CLOCK.format(new Date(time));
}

export function duration(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
  if (seconds < 1) return `${Math.max(Math.round(milliseconds), 0)} ms`;
  if (minutes < 1) return `${(milliseconds / 1000).toFixed(1)} s`;
  if (hours < 1) return `${minutes} min ${seconds % 60} s`;
  return days < 1 ? `${hours} h ${minutes % 60} min` : `${days} d ${hours % 24} h`;
}

export function count(number, one, many = `${one}s`) {
  return `${number.toLocaleString()} ${number === 1 ? one : many}`;
}

/** Of records that have tokens, and a cost if their model has prices. */
export function usageText(records) {
  const sum = (name) => records.reduce((total, each) => total + Number(each[name] ?? 0), 0);
  const tokens = `${count(sum("input_tokens"), "token")} in, ${sum("output_tokens").toLocaleString()} out`;
  const priced = records.some((each) => (each.cost ?? null) !== null);
  const cost = sum("cost").toLocaleString(undefined, { maximumSignificantDigits: 6 });
  return records.length > 0 && (priced ? `${tokens}, cost ${cost}` : tokens);
}

export function words(name) {
  return name.replaceAll("_", " ");
}

export function capital(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** A key such as `cost_centre` as a label. Any other is left as it was written. */
export function nameOf(key) {
  return /^[a-z]+(_[a-z]+)*$/.test(key) ? capital(words(key)) : asText(key);
}

/** What people decide on must read as what it is, so a character that could hide that is spelled out. */
export function asText(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  const digits = (character) => character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return text.replace(DECEPTIVE, (character) => `‹U+${digits(character)}›`);
}

export function pathText(path) {
  return path.map(([node, index]) => (index === null ? node : `${node}[${index}]`)).join("/");
}
