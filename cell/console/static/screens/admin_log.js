// Who changed what in the tenant and the mesh.

import * as api from "../api.js";
import { h, redraw } from "../dom.js";
import { filterForm, period, periodFilters, textFilter } from "../filters.js";
import { count, words } from "../format.js";
import { poll } from "../polling.js";
import { address } from "../routes.js";
import { empty, note, pager, table, time } from "../widgets.js";

const FILTERS = ["act", "subject", "actor", "since", "until"];

export function adminLogScreen({ query, signal }) {
  const [notice, list] = [h("div", {}), h("div", { class: "stack" })];
  const filtered = FILTERS.some((name) => query[name]);
  const { subject, actor, cursor } = query;
  const act = query.act?.toLowerCase().replaceAll(" ", "_");
  poll(signal, notice, async () => {
    const log = await api.get("/v1/admin/log", { act, subject, actor, cursor, ...period(query) }, signal);
    redraw(list, log, () => [
      log.unread > 0 &&
        note("wait", `Left out, as above your clearance or damaged: ${count(log.unread, "record")}.`),
      log.records.length
        ? table(["Time", "Act", "Subject", "By", "Detail"], log.records.map(row))
        : empty(log.cursor ? "None so far fits. There are older records." : "No record fits."),
      pager("admin-log", query, log.cursor),
    ]);
  });
  const controls = [["act", "subject", "actor"].map((name) => textFilter(query, name)), periodFilters(query)];
  return [h("h1", {}, "Admin log"), filterForm("admin-log", filtered, controls), notice, list];
}

function row({ id, time: when, act, tenant, subject, who, signer, detail, problem }) {
  const link = (label, filter) =>
    h("a", { href: address("admin-log", filter), "data-key": id + label }, label);
  const pairs = Object.entries(detail).map(([name, value]) =>
    h("span", { class: "chip" }, `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`),
  );
  return [
    time(when),
    [link(words(act), { act }), tenant === null && h("span", { class: "chip" }, "whole mesh")],
    subject && link(subject, { subject }),
    h(
      "div",
      {},
      who,
      problem
        ? note("bad", `Its signature does not count: ${problem}`)
        : h("div", {}, h("small", {}, `signed by ${signer}`)),
    ),
    pairs.length > 0 && h("div", { class: "chips" }, pairs),
  ];
}
