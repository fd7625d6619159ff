// Asking again and again without becoming a load on the cell.

import { redraw } from "./dom.js";
import { problem } from "./widgets.js";

const EVERY_MS = 3000;
const LEAST_REST_MS = 250;
const MOST_REST_MS = 20_000;
/** After an answer that took a time, rest for this many times as long. */
const REST_FACTOR = 4;

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/**
 * Call `load` while the page is visible, until `signal` aborts, it gives false or it is refused for good.
 * Its error is shown in `notice`. Gives a function that asks for the next call to come soon.
 * `pause` may give another time to leave between two calls.
 */
export function poll(signal, notice, load, pause = () => null) {
  let hurry = () => {};
  async function loop() {
    // The first call may load far more than the later ones, so it says nothing of their cost.
    for (let factor = 0; !signal.aborted; factor = REST_FACTOR) {
      const hurried = new Promise((resolve) => (hurry = resolve));
      const began = performance.now();
      if (!document.hidden && !(await attempt(signal, notice, load))) return;
      await sleep(Math.min(Math.max(factor * (performance.now() - began), LEAST_REST_MS), MOST_REST_MS));
      await Promise.race([hurried, sleep(pause() ?? EVERY_MS)]);
    }
  }
  document.addEventListener("visibilitychange", () => hurry(), { signal });
  addEventListener("online", () => hurry(), { signal });
  loop();
  return () => hurry();
}

/**
 * Gives a function of a key and a `load`, which gets a signal. For each new key it abandons the last load
 * and tries the new one until that succeeds or is refused for good.
 */
export function latest(signal, notice) {
  let [asked, request] = [null, new AbortController()];
  signal.addEventListener("abort", () => request.abort());
  return (key, load) => {
    if (JSON.stringify(key) === asked || signal.aborted) return;
    request.abort();
    [asked, request] = [JSON.stringify(key), new AbortController()];
    const own = request.signal;
    redraw(notice, null, () => null);
    poll(own, notice, async () => {
      await load(own);
      return false;
    });
  };
}

async function attempt(signal, notice, load) {
  try {
    const again = (await load()) !== false;
    if (!signal.aborted) redraw(notice, null, () => null);
    return again;
  } catch (error) {
    if (signal.aborted) return false;
    redraw(notice, error.message, () => problem(error, error.passing ? " Trying again…" : ""));
    return error.passing;
  }
}
