// Between a browser's date and time controls, which know no time zone, and RFC 3339.

const MINUTE_MS = 60_000;

/** From the value of a `datetime-local` control, with this browser's offset on that day. */
export function typedMoment(text) {
  const east = -new Date(text).getTimezoneOffset();
  const offset = new Date(Math.abs(east) * MINUTE_MS).toJSON().slice(11, 16);
  return `${text.length === 16 ? `${text}:00` : text}${east < 0 ? "-" : "+"}${offset}`;
}

export function momentText(value) {
  const moment = new Date(value);
  return new Date(moment - moment.getTimezoneOffset() * MINUTE_MS).toJSON()?.slice(0, 19) ?? "";
}

/** A time of day takes today's offset. */
export function typedTime(text) {
  return typedMoment(`${today()}T${text}`).slice(11);
}

export function timeText(value) {
  return momentText(`${today()}T${value}`).slice(11);
}

export function zoneHint() {
  return `In your time zone, ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;
}

function today() {
  return momentText(Date.now()).slice(0, 10);
}
