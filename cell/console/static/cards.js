// A list of things to decide, in which nothing moves under a person's hand.

import { fill, h } from "./dom.js";

/** New cards go last. A settled one keeps its place and its height, and says what happened. */
export class Cards {
  #open = new Map();
  /** By subject, the latest card. */
  #latest = new Map();
  #draw;
  #gone;
  #again;
  element = h("div", { class: "stack column" });

  /**
   * `draw(item, settle)` gives a card. `gone` is what one says when it was settled elsewhere, and `again`
   * when its subject has a newer card.
   */
  constructor(draw, gone, again) {
    this.#draw = draw;
    this.#gone = gone;
    this.#again = again;
  }

  /**
   * `load` gives a page: `items` as a Map by key, each with its `run` and its `subject`, and the `cursor`
   * of the next page. Gives that page.
   */
  async update(load) {
    // Only an answer to a later request shows that what was settled here has been asked anew.
    const settled = [...this.#open].filter(([, card]) => card.settled);
    const page = await load();
    for (const [key] of settled) this.#open.delete(key);
    for (const [key, card] of this.#open) {
      const onLaterPage = page.cursor && card.run < page.cursor;
      if (!card.settled && !page.items.has(key) && !onLaterPage) settle(card, "idle", this.#gone);
    }
    for (const [key, item] of page.items) {
      if (this.#open.has(key)) continue;
      const card = { run: item.run, settled: false };
      card.element = this.#draw(item, (tone, text) => {
        settle(card, tone, text);
        card.element.focus({ preventScroll: true });
      });
      card.element.tabIndex = -1;
      const earlier = this.#latest.get(item.subject);
      if (earlier) settle(earlier, "held", this.#again);
      this.#latest.set(item.subject, card);
      this.#open.set(key, card);
      this.element.append(card.element);
    }
    return page;
  }
}

function settle(card, tone, text) {
  const { element } = card;
  card.settled = true;
  element.style.minHeight = `${element.getBoundingClientRect().height}px`;
  element.classList.add("settled");
  for (const control of element.querySelectorAll("input, select, textarea")) control.disabled = true;
  const place = [...element.querySelectorAll(".buttons")].at(-1);
  fill(place, h("p", { class: "outcome", "data-tone": tone }, text));
}
