// Pan and zoom, by pointer, wheel, two fingers and keys.

const MARGIN = 24;
const MOST_ZOOM = 2.5;
const READABLE_ZOOM = 0.7;
/** Below this, text is left out: it could not be read, and drawing it is most of the cost. */
const TEXT_ZOOM = 0.35;
const DRAG_PIXELS = 4;
const KEY_PIXELS = 120;
/** As in run.css: the details are below the graph, so the page must scroll past it. */
export const STACKED = matchMedia("(max-width: 60rem)");
export const ZOOM_STEP = 1.4;
export const DIRECTIONS = new Map([
  ["ArrowLeft", [-1, 0]],
  ["ArrowRight", [1, 0]],
  ["ArrowUp", [0, -1]],
  ["ArrowDown", [0, 1]],
]);

export class Viewport {
  #frame;
  #scene;
  #moved;
  #size = { width: 1, height: 1 };
  #x = 0;
  #y = 0;
  #zoom = 1;
  /** Until someone pans or zooms, the graph follows the size of its frame. */
  #fitted = true;
  #pointers = new Map();

  /** `moved` is given a test of whether a box can now be read. */
  constructor(frame, scene, moved) {
    this.#moved = moved;
    this.#frame = frame;
    this.#scene = scene;
    frame.addEventListener("pointerdown", (event) => this.#pointers.set(event.pointerId, this.#point(event)));
    frame.addEventListener("pointermove", (event) => this.#drag(event));
    for (const end of ["pointerup", "pointercancel", "pointerleave"]) {
      frame.addEventListener(end, (event) => this.#pointers.delete(event.pointerId));
    }
    frame.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    frame.addEventListener("keydown", (event) => this.#key(event));
    new ResizeObserver(() => (this.#fitted ? this.fit() : this.#panBy(0, 0))).observe(frame);
  }

  fit(size = this.#size) {
    this.#size = size;
    this.#zoom = this.#fitting();
    this.#centre(size.width / 2, size.height / 2);
    this.#fitted = true;
  }

  zoomBy(factor, [x, y] = [this.#frame.clientWidth / 2, this.#frame.clientHeight / 2]) {
    const zoom = Math.min(Math.max(this.#zoom * factor, this.#fitting() / 2), MOST_ZOOM);
    const change = zoom / this.#zoom;
    this.#zoom = zoom;
    this.#panBy((x - this.#x) * (1 - change), (y - this.#y) * (1 - change));
  }

  /** Move only if the box is out of sight or too small to read. */
  reveal({ x, y, width, height }) {
    const within = (middle, extent, offset, room) =>
      Math.abs(middle * this.#zoom + offset - room / 2) + (extent * this.#zoom) / 2 <= room / 2;
    const { clientWidth, clientHeight } = this.#frame;
    const seen = within(x, width, this.#x, clientWidth) && within(y, height, this.#y, clientHeight);
    if (seen && this.#zoom >= READABLE_ZOOM) return;
    if (this.#zoom < READABLE_ZOOM) this.#zoom = 1;
    this.#centre(x, y);
  }

  #fitting() {
    const room = (side) => Math.max(side - 2 * MARGIN, MARGIN);
    const { clientWidth, clientHeight } = this.#frame;
    return Math.min(room(clientWidth) / this.#size.width, room(clientHeight) / this.#size.height, 1.15);
  }

  #centre(x, y) {
    this.#x = this.#frame.clientWidth / 2 - x * this.#zoom;
    this.#y = this.#frame.clientHeight / 2 - y * this.#zoom;
    this.#panBy(0, 0);
  }

  #panBy(x, y) {
    this.#fitted = false;
    this.#x += x;
    this.#y += y;
    const [across, down] = [this.#frame.clientWidth, this.#frame.clientHeight].map(
      (side) => side / this.#zoom,
    );
    const middle = { x: across / 2 - this.#x / this.#zoom, y: down / 2 - this.#y / this.#zoom };
    const inSight = (box) =>
      2 * Math.abs(box.x - middle.x) < across + box.width &&
      2 * Math.abs(box.y - middle.y) < down + box.height;
    this.#moved((box) => this.#zoom >= TEXT_ZOOM && inSight(box));
    this.#scene.setAttribute("transform", `translate(${this.#x} ${this.#y}) scale(${this.#zoom})`);
    this.#scene.classList.toggle("far", this.#zoom < TEXT_ZOOM);
  }

  #point({ clientX, clientY }) {
    const { left, top } = this.#frame.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  #drag(event) {
    const from = this.#pointers.get(event.pointerId);
    if (!from) return;
    const to = this.#point(event);
    // Capturing takes the click away from the node under the pointer, which is right only for a drag.
    if (!this.#frame.hasPointerCapture(event.pointerId) && distance(from, to) < DRAG_PIXELS) return;
    this.#frame.setPointerCapture(event.pointerId);
    const other = [...this.#pointers.values()].find((point) => point !== from);
    this.#pointers.set(event.pointerId, to);
    const share = other ? 0.5 : 1;
    this.#panBy(share * (to[0] - from[0]), share * (to[1] - from[1]));
    if (!other) return;
    const middle = [(to[0] + other[0]) / 2, (to[1] + other[1]) / 2];
    this.zoomBy(distance(to, other) / (distance(from, other) || 1), middle);
  }

  #wheel(event) {
    if (STACKED.matches && !event.ctrlKey) return;
    event.preventDefault();
    this.zoomBy(ZOOM_STEP ** (-event.deltaY / (event.deltaMode ? 3 : 100)), this.#point(event));
  }

  #key(event) {
    const direction = event.shiftKey && DIRECTIONS.get(event.key);
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (direction) this.#panBy(-KEY_PIXELS * direction[0], -KEY_PIXELS * direction[1]);
    else if (event.key === "+" || event.key === "=") this.zoomBy(ZOOM_STEP);
    else if (event.key === "-") this.zoomBy(1 / ZOOM_STEP);
    else if (event.key === "0") this.fit();
    else return;
    event.preventDefault();
  }
}

function distance(a, b) {
  return Math.hypot(a[0] - b[0], a[1] - b[1]);
}
