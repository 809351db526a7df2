import { empty, h } from "./dom.js";
import { clock, count, duration, joined, plural } from "./format.js";
import { CACHE_USES, STAGES, failure, hasFailed, helpAhead, whereTimeWent } from "./stages.js";

const SPANS = [8, 16, 28, 40, 60, 80, 116, 240, 480, 720]; // seconds
const FITTED = 12; // of the latest requests and loads
const ROWS = 8, ROW_HEIGHT = 12, BAND_HEIGHT = 13;
const FINEST = 1 / 300; // of the span; requests within so little of it share one bar
const DOING = { starting: "loading", ready: "serving", unloadable: "failed to load" };

const endOf = (call) => call.started + call.seconds.total;

export function timeline({ status, requests, changes, ahead }, chosen) {
  const now = status.now;
  const waiting = status.queue.map((entry) => ({
    ...entry, started: now - entry.seconds, waited_for: entry.waiting_for, seconds: { queue: entry.seconds, total: entry.seconds },
  }));
  const calls = [...requests, ...status.running, ...waiting].sort((a, b) => a.started - b.started);
  const span = Number(chosen) || fittingSpan(calls, changes, now);
  const start = now - span;
  const place = (from, to) => ({
    left: `${((from - start) / span) * 100}%`, width: `${((to - from) / span) * 100}%`,
  });

  const lanes = new Map();
  const lane = (name) => lanes.get(name) ?? lanes.set(name, { bands: [], calls: [], ahead: [] }).get(name);
  for (const band of bandsOf(changes, status)) if (band.to > start) lane(band.model).bands.push(band);
  for (const call of calls) if (endOf(call) > start) lane(call.model).calls.push(call);
  for (const work of ahead) if (work.at > start && !work.action.endsWith("_used")) lane(work.model).ahead.push(work);
  if (!lanes.size) return empty("Nothing has happened in this time. Loads and requests will show here.");

  const ticks = [1, 0.75, 0.5, 0.25].map((part) => h("span", {}, `−${duration(span * part).replace(".0", "")}`));
  const isCutShort = status.totals.requests > requests.length && requests.length > 0 && endOf(requests[0]) > start;
  return [
    ...[...lanes.keys()].sort().map((name) => {
      const { bands, calls, ahead } = lanes.get(name);
      const rows = pack(bunched(calls, span * FINEST));
      const height = BAND_HEIGHT + ROW_HEIGHT * (Math.max(0, ...rows.values()) + 1);
      return h("div.lane", { "data-key": name },
        h("span.name", {}, name),
        h("div.track", { style: { height: `${height}px` } },
          bands.map((band) => stripe(band, place(Math.max(band.from, start), band.to))),
          [...rows].map(([bunch, row]) => bar(bunch, { ...place(bunch.from, bunch.to), top: `${BAND_HEIGHT + row * ROW_HEIGHT}px` })),
          ahead.map((work) => mark(work, place(work.at - work.seconds, work.at)))));
    }),
    h("div.lane", {}, h("span"), h("div.axis", {}, ticks, h("span", {}, "now"))),
    isCutShort && h("p.quiet", {}, `Only the last ${plural(requests.length, "request")} are drawn, which go back to ${clock(requests[0].started)}.`),
  ];
}

function fittingSpan(calls, changes, now) {
  const loads = changes.filter((change) => change.state === "starting");
  const times = [...calls.map((call) => call.started), ...loads.map((load) => load.at)].sort((a, b) => a - b);
  const age = now - (times.slice(-FITTED)[0] ?? now);
  return SPANS.find((seconds) => seconds > age) ?? SPANS.at(-1);
}

// How much has been done ahead since swapper's start, and how much of it was of use.
export function doneAhead({ totals }) {
  return joined(
    totals.tokens_ahead && `${plural(totals.tokens_ahead, "token")} evaluated ahead, ${count(totals.tokens_ahead_used)} used`,
    totals.loads_ahead && `${plural(totals.loads_ahead, "load")} ahead, ${count(totals.loads_ahead_used)} used`);
}

// What a readout needs of a mark.
const readable = (key, model, at, text) => ({ "data-key": `${key} ${model}`, "data-at": at, title: joined(at && clock(at), model, text) });

// Nothing is evaluated ahead while a request runs, so that work has the first row to itself.
function mark({ model, action, at, tokens, seconds }, { left, width }) {
  if (action === "load") return h("div.mark.ahead-load", { ...readable(`ahead ${at}`, model, at, "loaded ahead"), style: { left } });
  const text = `evaluated ${plural(tokens, "token")} ahead in ${duration(seconds)}`;
  return h("div.call.ahead", { ...readable(`ahead ${at}`, model, at - seconds, text), style: { left, width, top: `${BAND_HEIGHT}px` } });
}

function bandsOf(changes, status) {
  const open = new Map(), loads = new Map(), bands = [];
  for (const change of changes) {
    const { model, state, reason, at } = change;
    const band = { ...change, from: at, to: status.now };
    if (open.has(model)) open.get(model).to = at;
    open.set(model, band);
    if (state === "failed" && loads.has(model)) Object.assign(loads.get(model), { state: "unloadable", reason });
    else if (state === "failed") bands.push({ ...band, to: at });
    else if (state !== "stopped") bands.push(band);
    if (state === "starting") loads.set(model, band);
    else if (state !== "stopping") loads.delete(model);
  }
  // A model that has run for longer than the history goes back.
  const older = status.models.filter(({ id, state }) => !open.has(id) && !["stopped", "failed"].includes(state));
  return [...bands, ...older.map(({ id, state }) => ({ model: id, state, from: 0, to: status.now }))];
}

function stripe({ model, state, reason, from, to }, style) {
  const length = from && to > from ? ` (${duration(to - from)})` : "";
  const text = [`${DOING[state] ?? state}${length}`, reason].filter(Boolean).join(": ");
  return h(`div.band.${state}`, { ...readable(`band ${from}`, model, from, text), style });
}

// Requests that are too short and too close to be told apart are drawn as one.
function bunched(calls, finest) {
  const bunches = new Map();
  for (const call of calls) {
    const key = call.seconds.total < finest ? `at ${Math.floor(call.started / finest)}` : call.id;
    if (!bunches.has(key)) bunches.set(key, { calls: [], from: call.started, to: call.started });
    const bunch = bunches.get(key);
    bunch.calls.push(call);
    bunch.to = Math.max(bunch.to, endOf(call));
  }
  return [...bunches.values()];
}

// Each goes in the first row that is free by then.
function pack(bunches) {
  const ends = [], rows = new Map();
  for (const bunch of bunches) {
    let row = ends.findIndex((end) => end <= bunch.from);
    if (row < 0) row = ends.length < ROWS ? ends.length : ends.indexOf(Math.min(...ends));
    ends[row] = bunch.to;
    rows.set(bunch, row);
  }
  return rows;
}

function bar({ calls, from }, style) {
  const [first] = calls;
  const sum = (stage) => calls.reduce((total, call) => total + (call.seconds[stage] ?? 0), 0);
  const seconds = Object.fromEntries([...STAGES, "total"].map((stage) => [stage, sum(stage)]));
  const failures = calls.filter(hasFailed).length;
  const text = calls.length > 1
    ? joined(`${plural(calls.length, "request")}: ${whereTimeWent({ seconds })}`, failures && `${count(failures)} failed`)
    : describe(first);
  const classes = `${failures ? ".failed" : ""}${calls.some(helpAhead) ? ".helped" : ""}`;
  return h(`div.call${classes}`, { ...readable(`call ${first.id}`, first.model, from, text), style },
    STAGES.filter((stage) => seconds[stage]).map((stage) => h(`span.${stage}`, { style: { flex: `${seconds[stage] / seconds.total} 0 0` } })));
}

const describe = (call) => joined(
  `${call.key ? `${call.key}'s` : "a"} request of ${duration(call.seconds.total)}: ${whereTimeWent(call)}`,
  call.error ? failure(call) : CACHE_USES[call.cache], call.reason, helpAhead(call));
