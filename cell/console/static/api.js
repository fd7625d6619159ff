// Calls of the HTTP API, with the browser's session.

import { queryText } from "./routes.js";

let me = null;
let leavingFor = null;

export class ApiError extends Error {
  /** The status is 0 if the cell did not answer. `field` and `misfits` are those of its problem. */
  constructor(status, message, { field, misfits } = {}) {
    super(message);
    this.status = status;
    this.field = field;
    this.misfits = misfits;
  }

  get passing() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

export async function signIn() {
  me = await whoIsSignedIn();
  return me;
}

async function whoIsSignedIn() {
  try {
    return parse(await exchange("/v1/me", {}));
  } catch (error) {
    if (error.status === 401) leaveFor(`/signin${queryText({ next: `/${location.hash}` })}`);
    throw error;
  }
}

/** Several calls may be refused at once, and each navigation would abort the one before. */
function leaveFor(address) {
  if (leavingFor !== address) location.replace(address);
  leavingFor = address;
}

export function person() {
  return me.person;
}

export function identity({ tenant, person } = me) {
  return JSON.stringify([tenant, person]);
}

/** Only for hiding what would be refused: the cell checks every call itself. */
export function may(scope) {
  return me.scopes.includes(scope) || (scope === "read" && me.scopes.includes("audit"));
}

export function ofRun(run, part = "") {
  return `/v1/runs/${encodeURIComponent(run)}${part && `/${part}`}`;
}

export async function get(path, fields = {}, signal = null) {
  return parse(await send(path + queryText(fields), { signal }));
}

export async function getLines(path, signal) {
  const lines = (await send(path, { signal })).split("\n");
  return lines.filter(Boolean).map((line) => JSON.parse(line));
}

/** Once the cell has answered, gives the lines in batches as they come. Reading them throws if it is cut. */
export async function stream(path, fields, signal) {
  const response = await reach(() => fetch(path + queryText(fields), { signal }));
  if (!response.ok) throw await refusal(response);
  return batches(response.body.pipeThrough(new TextDecoderStream()).getReader());
}

async function* batches(reader) {
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield lines.map((line) => JSON.parse(line));
  }
}

export async function post(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  const text = await send(path, { method: "POST", headers, body: JSON.stringify(body) });
  return text ? parse(text) : null;
}

const digits = (number) => number.replace(/e.*|\./gi, "").replace(/^[-0]+|0+$/g, "");

/** A number keeps digits that a double lacks: nobody should approve a rounded account number or amount. */
export function parse(text) {
  return JSON.parse(text, (key, value, context) => {
    if (typeof value !== "number") return value;
    const long = context && digits(context.source) !== digits(`${value}`);
    const rounded = long || Math.abs(value) > Number.MAX_SAFE_INTEGER;
    if (rounded && !JSON.rawJSON) throw new Error("This browser would round a very large number. Use a newer one.");
    return rounded ? JSON.rawJSON(context.source) : value;
  });
}

export function isMap(value) {
  return value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON?.(value);
}

/**
 * Another tab may have signed in since this one did, which also ends the session of a call that is under way.
 * This one goes on only if it is the same person.
 */
async function send(path, options) {
  const withToken = () => ({ ...options, headers: { ...options.headers, "Cellmesh-CSRF": me.csrf } });
  try {
    return await exchange(path, withToken());
  } catch (error) {
    if (error.field !== "csrf" && error.status !== 401) throw error;
  }
  const now = await whoIsSignedIn();
  if (identity(now) !== identity()) {
    throw new ApiError(
      403,
      `this browser is now signed in as ${now.person}, so nothing was done. Reload the page`,
    );
  }
  me = now;
  return exchange(path, withToken());
}

async function exchange(path, options) {
  const response = await reach(() => fetch(path, options));
  if (!response.ok) throw await refusal(response);
  return reach(() => response.text());
}

function reach(call) {
  return call().catch(() => Promise.reject(new ApiError(0, "the cell does not answer")));
}

async function refusal(response) {
  const explained = response.headers.get("Content-Type")?.startsWith("application/problem+json");
  const problem = explained
    ? await reach(() => response.json())
    : { detail: `HTTP status ${response.status}` };
  return new ApiError(response.status, problem.detail, problem);
}
