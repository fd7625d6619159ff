// Forms and dialogs that change something. A refusal is shown in place, and nothing typed is lost.

import { parse } from "./api.js";
import { fill, h, rememberFocus } from "./dom.js";
import { button, problem, toast } from "./widgets.js";

let restoreFocus = null;

/** `act` is given the button that was pressed, and is never under way twice at once. */
export function actionForm(controls, buttons, act) {
  const notice = h("div", {});
  const form = h(
    "form",
    { class: "stack", onsubmit },
    controls,
    notice,
    h("div", { class: "buttons" }, buttons),
  );
  async function onsubmit(event) {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    notice.style.visibility = "hidden"; // Emptying it would move what is below.
    try {
      await act(event.submitter);
    } catch (error) {
      if (!form.isConnected) return toast(problem(error).textContent); // It was left meanwhile.
      fill(notice, problem(error));
      notice.style.visibility = "";
    } finally {
      form.ariaBusy = null;
    }
  }
  return form;
}

export function ask({ title, text, controls = null, verb, danger = false, act }) {
  const buttons = [
    h("button", { class: danger ? "danger" : "primary" }, verb),
    button("Go back", () => dialog.close(), { autofocus: danger }),
  ];
  const form = actionForm([h("p", {}, text), controls], buttons, async () => {
    await act();
    dialog.close();
  });
  const dialog = showDialog(title, form);
}

export function tell(title, content) {
  const close = button("Close", () => dialog.close(), { autofocus: true });
  const dialog = showDialog(
    title,
    h("div", { class: "stack" }, content, h("div", { class: "buttons" }, close)),
  );
}

/** What opened it may have been drawn again or removed by the time that it closes. */
function showDialog(title, content) {
  const main = document.querySelector("main");
  const isOpen = () => main.querySelector("dialog[open]");
  if (!isOpen()) restoreFocus = rememberFocus(main);
  function onclose() {
    dialog.remove();
    const lost = document.activeElement === document.body;
    if (lost && !isOpen()) restoreFocus();
  }
  const dialog = h("dialog", { "aria-label": title, onclose }, h("h2", {}, title), content);
  main.append(dialog);
  dialog.showModal();
  return dialog;
}

/** The second click of a double click never presses another button than the first, whatever came between. */
export function guardDoubleClicks() {
  let first = null;
  function onclick(event) {
    const pressed = event.target.closest("button");
    if (event.detail <= 1) first = pressed;
    else if (pressed && !isSame(pressed, first)) {
      event.preventDefault();
      event.stopPropagation();
    }
  }
  document.addEventListener("click", onclick, { capture: true });
}

/** A button that was drawn again keeps its `data-key` and its words. */
function isSame(one, other) {
  const { key } = one.dataset;
  return one === other || (key && key === other?.dataset.key && one.textContent === other.textContent);
}

/** For a request that must take effect once, however often it is sent. */
export function newKey() {
  return `console-${crypto.getRandomValues(new BigUint64Array(2)).join("")}`;
}

export function typedJson(text, name) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${name} is not JSON: ${error.message}`);
  }
}
