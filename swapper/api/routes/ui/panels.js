// Each function turns data into elements.

import { button, empty, h } from "./dom.js";
import { count, duration, joined, plural, size } from "./format.js";
import { holdsMemory } from "./models.js";
import { address } from "./server.js";
import { CACHE_USES } from "./stages.js";

export function totals({ totals, models, snapshots, key }) {
  const prompt = totals.tokens_reused + totals.tokens_evaluated;
  const sum = (field) => models.reduce((total, model) => total + model[field], 0);
  const tile = (label, figure, detail) => h("div", {}, h("dt", {}, label), h("dd", {}, h("b", {}, figure), h("small", {}, detail)));
  return [
    tile("Waiting", count(sum("queued")), `${count(sum("in_flight"))} running`),
    tile("Time saved by cache", totals.seconds_saved ? duration(totals.seconds_saved) : "–", joined(`${size(snapshots.bytes + snapshots.memory.bytes)} of snapshots`, snapshots.problem)),
    tile("Prompt tokens reused", prompt ? `${Math.round((totals.tokens_reused / prompt) * 100)}%` : "–", `${count(totals.tokens_reused)} of ${count(prompt)}`),
    tile("Requests since start", count(totals.requests), joined(key.role === "admin" && plural(totals.loads, "load"), plural(totals.errors, "error"), totals.cancelled && `${count(totals.cancelled)} cancelled`)),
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
      h("ul.legend", {}, held.map(({ model, tone, bytes }) => h("li", {}, h(`i.${tone}`), `${model.id} ${size(bytes)}${model.state === "parked" ? " (parked)" : ""}`))));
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
