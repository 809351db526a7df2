// The charts of past use, by day, by model and by key.

import { byId, empty, h, show, stack, whenChanged } from "./dom.js";
import { updateSoon } from "./feed.js";
import { brief, duration, joined, plural } from "./format.js";
import { setUpReadout } from "./readout.js";
import { address, explain, read, withQuery } from "./server.js";

const PATIENCE = 30, SHORTEST_INTERVAL = 15, LONGEST_INTERVAL = 3600, STORED_WITHIN = 3; // seconds
const REST = 100; // times as long as the last reading took
const LABELLED_DAYS = 8;
const DAY = 86400e3; // milliseconds

// Each part is its colour, its label, and its amount in a row.
const MEASURES = {
  tokens: {
    unit: "tokens",
    format: brief,
    parts: [
      ["reused", "reused", (row) => row.tokens_reused],
      ["prompt", "evaluated", (row) => row.tokens_evaluated],
      ["generation", "generated", (row) => row.tokens_generated],
    ],
  },
  waits: {
    unit: "on average until a reply began",
    format: duration,
    parts: [["queue", "waiting"], ["load", "loading"], ["restore", "restoring"], ["prompt", "reading the prompt"]]
      .map(([stage, label]) => [stage, label, (row) => row.seconds[stage] / row.requests]),
  },
  saved: {
    unit: "saved",
    format: duration,
    parts: [
      ["reused", "by the cache", (row) => row.saved.cache],
      ["ahead", "by evaluating ahead", (row) => row.saved.evaluated_ahead],
      ["load", "by loading ahead", (row) => row.saved.loaded_ahead],
    ],
  },
};

let usage = null; // the rows by day, model and key, with their period and problem, and the role that they were read in
let isReading = false, isInView = false, refreshReadout;
let readAt = -Infinity, interval = 0, requests = null, usedAt = 0;

const period = () => Number(byId("period").value); // days

// It is read again only while someone can see it, and after there has been more use.
export function updateUsage({ now, totals, key: { role } }) {
  if (usage?.role !== role) usage = null;
  if (requests !== null && totals.requests !== requests) usedAt = now;
  requests = totals.requests;
  const age = now - readAt;
  const mayHaveChanged = usedAt + STORED_WITHIN > readAt || Boolean(usage?.problem) || age > LONGEST_INTERVAL;
  const isDue = isInView && !document.hidden && mayHaveChanged && age > interval;
  if (isReading || !(isDue || usage?.days !== period())) return;
  readAt = now;
  readUsage(period(), role);
}

async function readUsage(days, role) {
  const began = performance.now();
  const found = { days, role, day: [], model: [], key: [], problem: "" };
  isReading = true;
  try {
    for (const by of ["day", "model", "key"]) {
      const { rows, problem } = await read(withQuery(address("api", "usage"), { since: `${days}d`, by }), PATIENCE);
      found[by] = rows;
      found.problem ||= problem;
    }
  } catch (error) {
    found.problem = explain(error);
  }
  isReading = false;
  usage = found;
  interval = Math.max(SHORTEST_INTERVAL, ((performance.now() - began) / 1000) * REST);
  updateSoon();
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const amountOf = (row, { parts }) => sum(parts.map(([, , amount]) => amount(row)));
const stackOf = (row, { parts }) => stack(parts.map(([colour, , amount]) => [colour, amount(row)]));
const keyName = ({ key, key_id: id }) => key ?? (id ? `unnamed key ${id}` : "no key");

const details = (row, { parts, format }) => joined(
  ...parts.map(([, label, amount]) => amount(row) && `${format(amount(row))} ${label}`),
  plural(row.requests, "request"), row.errors && plural(row.errors, "error"));

export function showUsage() {
  const measure = MEASURES[document.querySelector("[name=measure]:checked").value];
  whenChanged(byId("usage"), [usage, measure], () => draw(measure));
}

function draw(measure) {
  byId("usage-charts").hidden = !usage?.model.length;
  show(byId("usage-summary"), summary());
  if (!usage?.model.length) return;
  show(byId("usage-legend"), measure.parts.map(([colour, label]) => h("li", {}, h(`i.${colour}`), label)));
  show(byId("usage-days"), columns(measure));
  show(byId("usage-models"), bars(usage.model, (row) => row.model, measure));
  show(byId("usage-keys"), bars(usage.key, keyName, measure));
  refreshReadout();
}

function summary() {
  if (!usage) return empty("Reading the history.");
  const problem = usage.problem && h("p.bad", {}, usage.problem);
  if (!usage.model.length) return problem || empty("No request has finished in this time.");
  const total = (amount) => sum(usage.model.map(amount));
  const tokens = total((row) => amountOf(row, MEASURES.tokens));
  const saved = MEASURES.saved.parts.map(([, label, amount]) => total(amount) && `${duration(total(amount))} ${label}`).filter(Boolean);
  const [top, second] = ranked(usage.key, MEASURES.tokens);
  return [problem, h("p", {},
    `${plural(total((row) => row.requests), "request")} and ${plural(tokens, "token")}. `,
    second && tokens > 0 && [h("b", {}, keyName(top)), ` used the most tokens, ${Math.round((amountOf(top, MEASURES.tokens) / tokens) * 100)}%. `],
    saved.length > 0 && `Time saved: ${saved.join(", ")}.`)];
}

const ranked = (rows, measure) => [...rows].sort((a, b) => amountOf(b, measure) - amountOf(a, measure));
const share = (amount, most) => `${most ? (amount / most) * 100 : 0}%`;

function bars(rows, nameOf, measure) {
  const inOrder = ranked(rows, measure);
  const most = inOrder.length && amountOf(inOrder[0], measure);
  return inOrder.map((row) => h("li", {},
    h("div.head", {}, h("span.name", {}, nameOf(row)), h("span", {}, measure.format(amountOf(row, measure)))),
    h("div.rail", {}, h("div", { style: { width: share(amountOf(row, measure), most) } }, stackOf(row, measure))),
    h("p.quiet", {}, details(row, measure))));
}

// The server's days, each as its midnight in UTC. They may lie a day off this browser's.
function daysShown() {
  const local = new Date();
  const today = Date.UTC(local.getFullYear(), local.getMonth(), local.getDate());
  const used = usage.day.map((row) => Date.parse(row.day));
  const first = Math.min(today - (usage.days - 1) * DAY, ...used);
  return Array.from({ length: (Math.max(today, ...used) - first) / DAY + 1 }, (_, at) => first + at * DAY);
}

function columns(measure) {
  const rows = new Map(usage.day.map((row) => [Date.parse(row.day), row]));
  const most = Math.max(0, ...usage.day.map((row) => amountOf(row, measure)));
  const days = daysShown();
  const isLabelled = days.length <= LABELLED_DAYS;
  const date = (day, parts) => new Date(day).toLocaleDateString("en", { ...parts, timeZone: "UTC" });
  const column = (day) => {
    const row = rows.get(day);
    const amount = row ? amountOf(row, measure) : 0;
    const figures = row ? joined(`${measure.format(amount)} ${measure.unit}`, details(row, measure)) : "no requests";
    const title = `${date(day, { weekday: "short", month: "short", day: "numeric" })}: ${figures}`;
    return h("div.column", { "data-key": day, "data-at": day, title },
      h("div", { style: { height: share(amount, most) } }, isLabelled && row && h("small", {}, measure.format(amount)), row && stackOf(row, measure)));
  };
  const labels = isLabelled
    ? days.map((day) => h("span.grow", {}, date(day, { weekday: "short" })))
    : [days[0], days.at(-1)].map((day) => h("span", {}, date(day, { month: "short", day: "numeric" })));
  return [
    h(isLabelled ? "div.columns" : "div.columns.dense", { "data-most": measure.format(most) }, days.map(column)),
    h("div.axis", {}, labels),
  ];
}

export function setUpUsage() {
  refreshReadout = setUpReadout(byId("usage-days"), byId("usage-readout"));
  byId("period").addEventListener("change", updateSoon);
  byId("measure").addEventListener("change", showUsage);
  new IntersectionObserver((entries) => (isInView = entries.at(-1).isIntersecting)).observe(byId("usage"));
}
