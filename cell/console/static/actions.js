// Forms and dialogs that change something. A refusal is shown in place, and nothing typed is lost.

import { parse } from "./api.js";
import { fill, h } from "./dom.js";
import { button, problem } from "./widgets.js";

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
    fill(notice);
    try {
      await act(event.submitter);
    } catch (error) {
      fill(notice, problem(error));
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
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("h2", {}, title),
    form,
  );
  document.querySelector("main").append(dialog);
  dialog.showModal();
}

export function typedJson(text, name) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${name} is not JSON: ${error.message}`);
  }
}
