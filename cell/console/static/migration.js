// Moving live runs to a published workflow, always after a dry run.

import { ask } from "./actions.js";
import * as api from "./api.js";
import { h } from "./dom.js";
import { field, listed, toast } from "./widgets.js";

/** `next` is given the name of the workflow that was chosen, and a place for its progress. */
export async function chooseTarget(title, usual, next) {
  let published;
  try {
    published = await api.get("/v1/workflows", { all: true });
  } catch (error) {
    return toast(`Could not list the workflows: ${error.message}`);
  }
  const option = ({ name, version }) =>
    h("option", { value: name, selected: name === usual }, `${name}, version ${version}`);
  const menu = h("select", { required: true }, h("option", { value: "" }), published.map(option));
  const progress = h("p", { role: "status" });
  ask({
    title,
    text: published.length
      ? "A dry run comes first, and changes nothing."
      : "No workflow is published. Publish the new document first.",
    controls: [field("To the workflow", menu), progress],
    verb: "Dry run",
    act: () => next(menu.value, progress),
  });
}

/** A migration takes the latest version, which must be the one that the dry run was of. */
export async function requireLatest({ workflow, digest }) {
  const [latest] = await api.get("/v1/workflows/versions", { name: workflow });
  if (latest.digest !== digest) {
    throw new Error(
      `a new version of ${workflow} has been published since the dry run: go back and repeat it`,
    );
  }
}

export function migrateRun(run, done) {
  const send = (fields) => api.post(api.ofRun(run.id, "migrate"), fields);
  return chooseTarget("Migrate this run", run.workflow, async (workflow) => {
    const tried = await send({ workflow, dry_run: true });
    if (tried.outcome === "unchanged") throw new Error("the run follows that version already");
    if (tried.outcome === "refused") throw new Error(["it would be refused:", ...tried.refusals].join("\n"));
    ask({
      title: `Migrate to ${workflow}?`,
      text: tried.changes.length ? "This would change:" : "It would follow the new document from here on.",
      controls: listed(tried.changes),
      verb: "Migrate the run",
      danger: true,
      async act() {
        await requireLatest(tried);
        await send({ workflow });
        toast(`The run now follows the latest version of ${workflow}.`);
        done();
      },
    });
  });
}
