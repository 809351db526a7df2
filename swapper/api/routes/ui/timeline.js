import { empty, h } from "./dom.js";
import { count, duration, joined, plural } from "./format.js";
import { STOPPED } from "./panels.js";

const SPANS = [8, 16, 28, 40, 60, 80, 116, 240, 480, 720];
const ROWS = 8, ROW_HEIGHT = 12, BAND_HEIGHT = 13, MOST_CALLS = 200;

export function timeline({ status, requests, changes, ahead }, chosen) {
  const now = status.now;
  const waiting = status.queue.map((entry) => ({
    ...entry, started: now - entry.seconds, seconds: { queue: entry.seconds, total: entry.seconds },
  }));
  const calls = [...requests, ...status.running, ...waiting].sort((a, b) => a.started - b.started);
  const age = now - (calls.slice(-12)[0]?.started ?? now);
  const span = Number(chosen) || (SPANS.find((seconds) => seconds > age) ?? SPANS.at(-1));
  const start = now - span;
  const place = (from, to) => ({
    left: `${((from - start) / span) * 100}%`, width: `${((to - from) / span) * 100}%`,
  });

  const lanes = new Map();
  const lane = (name) => lanes.get(name) ?? lanes.set(name, { bands: [], calls: [], ahead: [] }).get(name);
  for (const band of bandsOf(changes, status)) if (band.to > start) lane(band.model).bands.push(band);
  for (const call of calls) if (call.started + call.seconds.total > start) lane(call.model).calls.push(call);
  for (const work of ahead) if (work.at > start) lane(work.model).ahead.push(work);
  if (!lanes.size) return empty("Nothing has happened in this time. Loads and requests will show here.");

  const ticks = [1, 0.75, 0.5, 0.25].map((part) => h("span", {}, `−${duration(span * part).replace(".0", "")}`));
  return [
    ...[...lanes.keys()].sort().map((name) => {
      const { bands, calls, ahead } = lanes.get(name);
      const rows = pack(calls.slice(-MOST_CALLS));
      const height = BAND_HEIGHT + ROW_HEIGHT * (Math.max(0, ...rows.values()) + 1);
      return h("div.lane", { "data-key": name },
        h("span.name", { title: name }, name),
        h("div.track", { style: { height: `${height}px` } },
          bands.map((band) => h(`div.band.${band.state}`, {
            title: [band.state, band.reason].filter(Boolean).join(": "),
            style: place(Math.max(band.from, start), band.to),
          })),
          [...rows].map(([call, row]) => bar(call, {
            ...place(call.started, call.started + call.seconds.total), top: `${BAND_HEIGHT + row * ROW_HEIGHT}px`,
          })),
          ahead.slice(-MOST_CALLS).map((work) => mark(work, place(work.at - work.seconds, work.at)))));
    }),
    h("div.lane", {}, h("span"), h("div.axis", {}, ticks, h("span", {}, "now"))),
  ];
}

// How much has been done ahead since swapper's start, and how much of it was of use.
export function doneAhead({ totals }) {
  return joined(
    totals.tokens_ahead && `${plural(totals.tokens_ahead, "token")} evaluated ahead, ${count(totals.tokens_ahead_used)} used`,
    totals.loads_ahead && `${plural(totals.loads_ahead, "load")} ahead, ${count(totals.loads_ahead_used)} used`);
}

// Nothing is evaluated ahead while a request runs, so that work has the first row to itself.
function mark({ action, tokens, seconds }, { left, width }) {
  switch (action) {
    case "evaluated":
      return h("div.call.ahead", { title: `evaluated ${plural(tokens, "token")} ahead in ${duration(seconds)}`, style: { left, width, top: `${BAND_HEIGHT}px` } });
    case "tokens_used":
      return h("div.mark.ahead-used", { title: `a request used ${plural(tokens, "token")} that had been evaluated ahead`, style: { left } });
    case "load":
      return h("div.mark.ahead-load", { title: "loaded ahead", style: { left } });
    default:
      return h("div.mark.ahead-used", { title: "a request found it loaded ahead", style: { left } });
  }
}

function bandsOf(changes, status) {
  const open = new Map(), bands = [];
  for (const change of changes) {
    if (open.has(change.model)) open.get(change.model).to = change.at;
    open.set(change.model, { ...change, from: change.at, to: status.now });
    bands.push(open.get(change.model));
  }
  // A model that has run for longer than the history goes back.
  const older = status.models.filter((model) => !open.has(model.id));
  bands.push(...older.map(({ id, state }) => ({ model: id, state, from: 0, to: status.now })));
  return bands.filter((band) => !["stopped", "failed"].includes(band.state));
}

// Each call goes in the first row that is free by then.
function pack(calls) {
  const ends = [], rows = new Map();
  for (const call of calls) {
    let row = ends.findIndex((end) => end <= call.started);
    if (row < 0) row = ends.length < ROWS ? ends.length : ends.indexOf(Math.min(...ends));
    ends[row] = call.started + call.seconds.total;
    rows.set(call, row);
  }
  return rows;
}

function bar(call, style) {
  const { queue, load = 0, restore, prompt, generation, total } = call.seconds;
  const parts = Object.entries({ wait: queue + load, restore, prompt, generation }).filter(([, seconds]) => seconds);
  const title = parts.map(([name, seconds]) => `${name} ${duration(seconds)}`).join(", ");
  return h(call.error && !STOPPED[call.error] ? "div.call.failed" : "div.call", { title, style },
    parts.map(([name, seconds]) => h(`span.${name}`, { style: { flex: `${seconds / total} 0 1px` } })));
}
