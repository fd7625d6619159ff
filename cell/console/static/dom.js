// Every element is made here, and a string always becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap();

export function h(tag, attributes, ...children) {
  return dress(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return dress(document.createElementNS(SVG, tag), attributes, children);
}

/** Replace the children. The focus stays with the element that has the same `data-key`. */
export function fill(parent, ...children) {
  const key = parent.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  parent.replaceChildren(gather(children));
  if (key === undefined) return;
  const heir = [...parent.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  heir?.focus({ preventScroll: true });
}

/** Fill only if the data has changed, so that a refresh does not take a selection or a click away. */
export function redraw(parent, data, draw) {
  const signature = JSON.stringify(data);
  if (drawn.get(parent) === signature) return;
  drawn.set(parent, signature);
  fill(parent, draw());
}

function dress(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(gather(children));
  return element;
}

function gather(children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) if (isGiven(child)) fragment.append(child);
  return fragment;
}

function isGiven(value) {
  return value !== false && value !== null && value !== undefined;
}
