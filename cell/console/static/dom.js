// Every element is made here, and a string always becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap();

export function h(tag, attributes, ...children) {
  return dress(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return dress(document.createElementNS(SVG, tag), attributes, children);
}

/** Replace the children, without losing the focus. */
export function fill(parent, ...children) {
  const restore = parent.contains(document.activeElement) && rememberFocus(parent);
  parent.replaceChildren(gather(children));
  if (restore) restore();
}

/**
 * Gives a function that gives the focus back: to the same element, to the one that now has its `data-key`,
 * or else to what was around it.
 */
export function rememberFocus(within) {
  const focused = document.activeElement;
  const { key } = focused.dataset;
  const around = [];
  for (let each = focused; each; each = each.parentElement?.closest("[tabindex]")) around.push(each);
  return () => {
    const heir = [...within.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
    const next = focused.isConnected ? focused : (heir ?? around.find((each) => each.isConnected));
    next?.focus({ preventScroll: true });
  };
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
