// Addresses are `#/SCREEN/ID?QUERY`, so a cell serves one page and every view has a link.

export function current() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [screen, id] = path.split("/");
  return { screen, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** With its `?`. Empty fields are left out. */
export function queryText(fields) {
  const text = String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
  return text && `?${text}`;
}

export function address(path, fields = {}) {
  return `#/${path}${queryText(fields)}`;
}

export function runAddress(run, { view, step } = {}) {
  return address(`runs/${encodeURIComponent(run)}`, { view, step: step && JSON.stringify(step) });
}

/** A name may hold any character, so it goes in the query. Without a version it is the latest. */
export function workflowAddress(name, version = null) {
  return address("workflows", { name, version });
}

/** The path of a step from an address, or null if it is not one. */
export function stepFrom(text) {
  try {
    const path = JSON.parse(text);
    const sound = ([node, index]) => typeof node === "string" && (index === null || Number.isInteger(index));
    return path.length && path.every(sound) ? path : null;
  } catch {
    return null;
  }
}
