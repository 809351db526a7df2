// Each function turns data into elements. A button says what it does in data attributes.

import { empty, h } from "./dom.js";
import { clock, count, duration, plural, size } from "./format.js";
import { address } from "./server.js";

const button = (label, subject, method, path) =>
  h("button", { type: "button", "aria-label": `${label} ${subject}`, "data-method": method, "data-path": path }, label);

const joined = (...parts) => parts.filter(Boolean).join(" · ");

const holdsMemory = (model) => !["stopped", "failed"].includes(model.state);

export function totals({ totals, models, snapshots }) {
  const prompt = totals.tokens_reused + totals.tokens_evaluated;
  const sum = (field) => models.reduce((total, model) => total + model[field], 0);
  const tile = (label, figure, detail) => h("div", {}, h("dt", {}, label), h("dd", {}, h("b", {}, figure), h("small", {}, detail)));
  return [
    tile("Waiting", count(sum("queued")), `${count(sum("in_flight"))} running`),
    tile("Time saved by cache", totals.seconds_saved ? duration(totals.seconds_saved) : "–", joined(`${size(snapshots.bytes + snapshots.memory.bytes)} of snapshots`, snapshots.problem)),
    tile("Prompt tokens reused", prompt ? `${Math.round((totals.tokens_reused / prompt) * 100)}%` : "–", `${count(totals.tokens_reused)} of ${count(prompt)}`),
    tile("Requests", count(totals.requests), `${plural(totals.loads, "load")}, ${plural(totals.errors, "error")}`),
  ];
}

export function pause({ paused_until: until }) {
  const end = until ? ` until ${new Date(until * 1000).toLocaleString()}` : "";
  return `swapper is paused${end}, and refuses requests. To end the pause, run: swapper resume`;
}

export function queue({ queue, running }) {
  const entry = (call, doing, seconds) => h("div.item", { "data-key": call.id },
    h("div", {}, h("span.name", {}, call.model), h("span.quiet", {}, ` ${duration(seconds)}`), h("p", {}, doing)),
    button("Cancel", `request ${call.id}`, "POST", address("api", "inflight", call.id, "cancel")));
  const entries = [
    ...queue.map((call) => entry(call, `Waiting for ${call.waiting_for}`, call.seconds)),
    ...running.map((call) => entry(call, joined(
      call.seconds.generation > 0 ? "Generating" : "Running", call.node && `on ${call.node}`, call.slot !== null && `slot ${call.slot}`, call.cache && `cache ${call.cache}`,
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
      h("div.head", {}, h("span.name", {}, device), h("span.quiet", {}, figures)),
      h("div.meter", { role: "img", "aria-label": figures }, held.map(({ tone, bytes }) =>
        h(`span.${tone}`, { style: { width: `${(bytes / Math.max(budget, used)) * 100}%` } }))),
      h("ul.legend", {}, held.map(({ model, tone, bytes }) => h("li", {}, h(`i.${tone}`), `${model.id} ${size(bytes)}`))));
  });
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

export function models({ models }, filter, sessions) {
  if (!models.length) return empty("There are no models. Add one to the config, or run: swapper serve FOLDER");
  const matches = (model) => [model.id, ...model.aliases].some((name) => name.toLowerCase().includes(filter.toLowerCase()));
  const isActive = (model) => holdsMemory(model) || model.queued > 0;
  // In a short list nothing moves under the pointer. In a long one, what is active must be in view.
  const shown = models.filter(matches).sort((a, b) => (models.length > 8 ? isActive(b) - isActive(a) : 0));
  const names = new Map(sessions.map((session) => [session.id, session.session]));
  return shown.length ? shown.map((model) => modelRow(model, names)) : empty("No model matches.");
}

function modelRow(model, sessionNames) {
  const bytes = Object.values(model.memory).reduce((total, part) => total + part, 0);
  const [label, action] = holdsMemory(model) ? ["Unload", "unload"] : ["Load", "load"];
  return h("div.model", { "data-key": model.id },
    h("div", {},
      h("p.name", {}, model.id),
      h(`p.state.is-${model.state}`, {}, joined(model.state, model.downloaded_bytes && `${size(model.downloaded_bytes)} downloaded`, model.resident && "resident", model.queued && `${model.queued} waiting`)),
      model.state === "starting" && h("progress", { value: model.load_progress, "aria-label": `Loading ${model.id}` })),
    h("div.figures", {},
      h("p", {}, bytes ? `${size(bytes)} ${model.memory_source}` : model.local ? "size unknown" : `on ${Object.keys(model.nodes).join(", ")}`),
      h("p.quiet", {}, joined(model.context && `${count(model.context)} context`, model.average_reply_seconds && `${duration(model.average_reply_seconds)} a reply`))),
    h("ul.slots", { "aria-label": "Slots" }, model.slots.map((slot) =>
      h(`li.slot${slot.busy ? ".busy" : slot.session ? ".filled" : ""}`, {}, h("b", {}, slot.id), joined(
        slot.busy ? "busy" : slot.session ? `${sessionNames.get(slot.session) ?? slot.session} · ${count(slot.tokens)}` : "empty",
        ...slot.tags.map((tag) => `#${tag}`))))),
    model.local && h("div.row", {},
      button(label, model.id, "POST", address("api", "models", action, model.id)),
      h("a.button", { href: `${address("upstream", ...model.id.split("/"))}/`, target: "_blank", "aria-label": `Page of ${model.id}` }, "Page")),
    model.reason && h(model.state === "failed" ? "p.note.bad" : "p.note.quiet", {}, model.state === "failed" ? model.reason : `${model.state === "parked" ? "Parked" : "Leaving"}, as ${model.reason}.`),
    model.degraded && h("p.note.bad", {}, `Degraded: ${model.degraded}.`),
    holdsMemory(model) && !model.snapshots.enabled && h("p.note.quiet", {}, `No snapshots: ${model.snapshots.reason}.`));
}

export function requests(requests) {
  if (!requests.length) return empty("No request has finished yet.");
  const figures = ["Wait", "Total", "Reused", "Evaluated", "Tokens/s"];
  const rows = requests.slice(-100).reverse().map((call) => {
    const { queue, load, restore, total } = call.seconds;
    const failure = call.error && [call.error, call.error_message].filter(Boolean).join(" · ");
    const numbers = [duration(queue + load + restore), duration(total), count(call.tokens_reused),
      count(call.tokens_evaluated), count(call.tokens_per_second && Math.round(call.tokens_per_second))];
    return h("tr", { "data-key": call.id },
      h("td.quiet", {}, clock(call.started)), h("td", { title: call.route }, call.model),
      numbers.map((text) => h("td.number", {}, text)),
      h("td", {}, failure ? h("span.bad", {}, failure) : [call.cache ?? (call.node ? `sent to ${call.node}` : "–"), call.reason && h("span.quiet", {}, ` · ${call.reason}`)]));
  });
  const head = h("tr", {}, h("th", {}, "Time"), h("th", {}, "Model"), figures.map((text) => h("th.number", {}, text)), h("th", {}, "Cache"));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows));
}

export function sessions(sessions) {
  if (!sessions.length) return empty("No conversation is cached.");
  return sessions.slice(0, 100).map((session) => h("div.item", { "data-key": `${session.id} ${session.model}` },
    h("div", {}, h("p.name", {}, session.session ?? session.id), h("p.quiet", {}, joined(
      session.model ?? "an earlier command", plural(session.tokens, "token"),
      session.slot !== null && `slot ${session.slot}`, session.bytes && `${size(session.bytes)} saved`,
      session.unusable && `unusable, as ${session.unusable}`))),
    button("Forget", session.session ?? session.id, "DELETE", address("api", "sessions", session.id))));
}

export const options = (entries) => entries.map(([value, label]) => h("option", { value, "data-key": value }, label));
