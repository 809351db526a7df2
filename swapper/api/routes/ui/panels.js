// Each function turns data into elements.

import { button, empty, h } from "./dom.js";
import { ago, clock, count, duration, joined, plural, size } from "./format.js";
import { holdsMemory } from "./models.js";
import { address } from "./server.js";

const CACHE_USES = {
  slot: "Still loaded",
  restored: "Restored from a saved copy",
  seeded: "Reused another chat's opening",
  miss: "Read from the start",
};
const ALIKE_ENDING = 24; // characters
export const STOPPED = { cancelled: "Cancelled", client_left: "Stopped by its client" };

export function totals({ totals, models, snapshots, key }) {
  const prompt = totals.tokens_reused + totals.tokens_evaluated;
  const sum = (field) => models.reduce((total, model) => total + model[field], 0);
  const tile = (label, figure, detail) => h("div", {}, h("dt", {}, label), h("dd", {}, h("b", {}, figure), h("small", {}, detail)));
  return [
    tile("Waiting", count(sum("queued")), `${count(sum("in_flight"))} running`),
    tile("Time saved by cache", totals.seconds_saved ? duration(totals.seconds_saved) : "–", joined(`${size(snapshots.bytes + snapshots.memory.bytes)} of snapshots`, snapshots.problem)),
    tile("Prompt tokens reused", prompt ? `${Math.round((totals.tokens_reused / prompt) * 100)}%` : "–", `${count(totals.tokens_reused)} of ${count(prompt)}`),
    tile("Requests", count(totals.requests), joined(key.role === "admin" && plural(totals.loads, "load"), plural(totals.errors, "error"), totals.cancelled && `${count(totals.cancelled)} cancelled`)),
  ];
}

export function pause({ paused_until: until, key }) {
  const end = until ? ` until ${new Date(until * 1000).toLocaleString()}` : "";
  return [
    h("p", {}, `swapper is paused${end}, and refuses requests.`),
    key.role === "admin" && button("Resume", "serving", "POST", address("api", "resume")),
  ];
}

export function queue({ queue, running }) {
  const entry = (call, doing, seconds) => h("div.item", { "data-key": call.id },
    h("div", {}, h("span.name", {}, call.model), h("span.quiet", {}, ` ${joined(call.key, duration(seconds))}`), h("p", {}, doing)),
    button("Cancel", `request ${call.id}`, "POST", address("api", "inflight", call.id, "cancel")));
  const entries = [
    ...queue.map((call) => entry(call, joined(
      `Waiting for ${call.waiting_for}`, call.turn_of.length > 0 && `It is the turn of ${call.turn_of.join(" and ")}`, call.priority !== "normal" && `${call.priority} priority`,
    ), call.seconds)),
    ...running.map((call) => entry(call, joined(
      call.seconds.generation > 0 ? "Generating" : "Running", call.node && `on ${call.node}`, call.slot !== null && `slot ${call.slot}`, CACHE_USES[call.cache],
    ), call.seconds.total)),
  ];
  return entries.length ? entries : empty("No request is open.");
}

export function memory({ memory, models }) {
  return Object.entries(memory).map(([device, { budget, used: byModels, snapshots, limited }]) => {
    const held = models
      .map((model, index) => ({ model, tone: `tone-${index % 6}`, bytes: model.memory[device] }))
      .filter(({ model, bytes }) => holdsMemory(model) && bytes);
    if (snapshots) held.push({ model: { id: "snapshots" }, tone: "parked", bytes: snapshots });
    const used = byModels + snapshots;
    const figures = `${size(used)} of ${size(budget)}${limited ? " budget" : ""}`;
    return h("div.device", { "data-key": device },
      h("div.head", {}, h("span.name", {}, device === "host" ? "RAM (host)" : `GPU (${device})`), h("span.quiet", {}, figures)),
      h("div.meter", { role: "img", "aria-label": figures }, held.map(({ tone, bytes }) =>
        h(`span.${tone}`, { style: { width: `${(bytes / Math.max(budget, used)) * 100}%` } }))),
      h("ul.legend", {}, held.map(({ model, tone, bytes }) => h("li", {}, h(`i.${tone}`), `${model.id} ${size(bytes)}`))));
  });
}

export function snapshots({ snapshots: { memory, bytes, max_bytes: most, bytes_written: written, problem } }) {
  const tier = (name, used, limit, note, trouble) => {
    const figures = limit ? `${size(used)} of ${size(limit)}` : "off";
    return h("div.device", { "data-key": name },
      h("div.head", {}, h("span", {}, name), h("span.quiet", {}, joined(figures, note))),
      h("div.meter.thin", { role: "img", "aria-label": figures }, h("span.parked", { style: { width: `${limit ? (used / limit) * 100 : 0}%` } })),
      trouble && h("p.bad", {}, trouble));
  };
  return [
    tier("Snapshots in RAM", memory.bytes, memory.max_bytes, "", memory.problem),
    tier("Snapshots on disk", bytes, most, written && `${size(written)} written`, problem),
  ];
}

export function nodes({ nodes, nats_connected }) {
  return [
    !nats_connected && h("p.bad", {}, "NATS is not connected. This is the last that was heard."),
    ...nodes.map((node) => h("div.item", { "data-key": node.name },
      h("div", {}, h("p.name", {}, node.name), h(`p.state.is-${{ up: "ready", leaving: "draining" }[node.state] ?? "failed"}`, {}, node.state)),
      h("ul.slots", {}, node.models.filter(holdsMemory).map((model) =>
        h("li.slot.filled", {}, h("b", {}, model.id), joined(model.state, model.in_flight && `${model.in_flight} running`, model.queued && `${model.queued} waiting`)))),
      h("p.quiet", {}, joined(...Object.entries(node.memory).map(([device, { used, budget }]) => `${device} ${size(used)} of ${size(budget)}`))))),
  ];
}

function outcome({ error, error_message: message, cache, node, reason, difference }) {
  if (error) return STOPPED[error] ? h("span.quiet", {}, STOPPED[error]) : h("span.bad", {}, joined(`Failed (${error})`, message));
  return [CACHE_USES[cache] ?? (node ? `Sent to ${node}` : "–"), reason && h("span.quiet", {}, ` · ${reason}`), difference && changed(difference)];
}

// Control characters are spelled out, as they may be all that differs, and some would turn the text around.
const spelled = (text) => text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) =>
  ({ "\n": "\\n", "\t": "\\t", "\r": "\\r" })[character] ?? `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

// Both texts are cut at one length, so after an insertion one goes on further. Returns where each has got to at the other's end.
function commonEnds(old, now, start) {
  const endWithin = (text, other) => {
    const tail = other.slice(-ALIKE_ENDING);
    for (let end = text.length; end - ALIKE_ENDING >= start; end--) {
      if (tail.every((character, at) => character === text[end - ALIKE_ENDING + at])) return end;
    }
    return 0;
  };
  const inOld = endWithin(old, now);
  return inOld ? [inOld, now.length] : [old.length, endWithin(now, old) || now.length];
}

// Both texts, with what lies between their common start and their common end marked.
function changed({ message, role, before, after }) {
  const old = [...spelled(before)], now = [...spelled(after)];
  let start = 0;
  while (start < old.length && old[start] === now[start]) start++;
  let [oldEnd, nowEnd] = commonEnds(old, now, start);
  while (Math.min(oldEnd, nowEnd) > start && old[oldEnd - 1] === now[nowEnd - 1]) [oldEnd, nowEnd] = [oldEnd - 1, nowEnd - 1];
  const line = (label, tag, text, end) => [h("dt", {}, label), h("dd", {},
    text.slice(0, start).join(""), h(tag, {}, text.slice(start, end).join("")), text.slice(end).join(""))];
  const place = joined(message && `message ${message}`, role && spelled(role));
  return h("dl.difference", { title: place || null }, ...(before === after ? [line("At", "span", old, start)] : [line("Before", "del", old, oldEnd), line("After", "ins", now, nowEnd)]));
}

export function requests(requests) {
  if (!requests.length) return empty("No request has finished yet.");
  const figures = ["Wait", "Total", "Reused", "Evaluated", "Tokens/s"];
  const rows = requests.slice(-100).reverse().map((call) => {
    const { queue, load, restore, total } = call.seconds;
    const numbers = [duration(queue + load + restore), duration(total), count(call.tokens_reused),
      count(call.tokens_evaluated), count(call.tokens_per_second && Math.round(call.tokens_per_second))];
    return h("tr", { "data-key": call.id },
      h("td.quiet", {}, clock(call.started)), h("td", { title: call.route }, call.model, call.key && h("span.quiet", {}, ` for ${call.key}`)),
      numbers.map((text, at) => h("td.number", { title: !at && call.waited_for ? `Waited for ${call.waited_for}` : null }, text)),
      h("td", {}, outcome(call)));
  });
  const head = h("tr", {}, h("th", {}, "Time"), h("th", {}, "Model"), figures.map((text) => h("th.number", {}, text)), h("th", {}, "Cache"));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows));
}

export function sessions(sessions, now) {
  if (!sessions.length) return empty("No conversation is cached.");
  return sessions.map((session) => {
    const { id, opening, model, tokens, slot, bytes, memory_bytes: inRam, last_used: used } = session;
    const name = session.session ?? (opening || id);
    return h("div.item", { "data-key": `${id} ${model}` },
      h("div", {},
        h("p.name", { title: id }, name),
        session.session && opening && h("p", {}, opening),
        h("p.quiet", { title: new Date(used * 1000).toLocaleString() }, joined(
          model ?? "an earlier command", ago(now - used), `${session.tokens_exact ? "" : "at most "}${plural(tokens, "token")}`,
          slot !== null && `loaded in slot ${slot}`, inRam && `${size(inRam)} in RAM`, bytes > inRam && `${size(bytes - inRam)} on disk`,
          session.unusable && `unusable, as ${session.unusable}`))),
      button("Forget", name, "DELETE", address("api", "sessions", id)));
  });
}

export const options = (entries) => entries.map(([value, label]) => h("option", { value, "data-key": value }, label));
