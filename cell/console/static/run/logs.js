// What one step printed, logged and raised, as it happens.

import * as api from "../api.js";
import { fill, h } from "../dom.js";
import { clock, count } from "../format.js";
import { latest, sleep } from "../polling.js";

const KEPT_LINES = 2000;
const PAUSE_MS = 1000;
const TONES = { traceback: "bad", error: "bad", critical: "bad", warning: "wait", stderr: "wait" };

export class Logs {
  #feed;
  #node = null;
  #cuts = 0;
  #load;
  #notice = h("div", {});
  #dropped = h("small", {});
  #lines = h("pre", { class: "log", tabindex: 0, role: "log" });
  #body = h(
    "section",
    { class: "stack", "aria-label": "Log" },
    h("h3", {}, "Log", this.#dropped),
    this.#lines,
  );
  element = h("div", {}, this.#notice, this.#body);

  constructor(feed, signal) {
    this.#feed = feed;
    this.#load = latest(signal, this.#notice);
    // As the run's own stream does, it gives up its connection in the background.
    document.addEventListener("visibilitychange", () => this.update(this.#node), { signal });
  }

  /** The step's path as text, or null. */
  update(node) {
    if (node !== this.#node || !node) this.#body.hidden = true;
    this.#node = node;
    this.element.hidden = !node;
    this.#load([node, this.#cuts, document.hidden], (signal) => node && this.#read(node, signal));
  }

  /** A stream always begins with the first line. */
  async #read(node, signal) {
    const fields = { node, follow: !this.#feed.run.ended };
    const batches = await api.stream(api.ofRun(this.#feed.id, "logs"), fields, signal);
    let last = null;
    let dropped = 0;
    try {
      for await (const batch of batches) {
        const box = this.#lines;
        const atEnd = !last || box.scrollHeight - box.scrollTop - box.clientHeight < 4;
        for (const line of batch.filter((each) => each.node === node)) {
          if (!last) fill(box);
          if (line.attempt !== last?.attempt || line.cell !== last.cell)
            box.append(h("strong", {}, `Attempt ${line.attempt} on ${line.cell}\n`));
          box.append(drawn((last = line)));
        }
        for (let over = box.childElementCount - KEPT_LINES; over > 0; over--, dropped++)
          box.firstChild.remove();
        fill(this.#dropped, dropped > 0 && `cellmesh logs has ${count(dropped, "earlier line")}`);
        if (last) this.#body.hidden = false;
        if (atEnd) box.scrollTop = box.scrollHeight;
      }
      if (!fields.follow) return; // A proxy may end a stream in good order while the run goes on.
    } catch {
      // A proxy cuts a stream that is silent for long. If the cell is away, the next request says so.
    }
    await sleep(PAUSE_MS);
    if (signal.aborted) return;
    this.#cuts++;
    this.update(node);
  }
}

function drawn({ source, time, text }) {
  const lead = source !== "traceback" && h("span", { class: "soft" }, `${clock(time)} ${source} `);
  return h("span", { "data-tone": TONES[source] }, lead, `${text}\n`);
}
