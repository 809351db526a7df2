// The list of models.

import { button, empty, h } from "./dom.js";
import { count, duration, joined, size } from "./format.js";
import { address } from "./server.js";

const SHORT_LIST = 8;

export const holdsMemory = (model) => !["stopped", "failed"].includes(model.state);

export function models(status, filter, sessionNames) {
  const all = status.models, isAdmin = status.key.role === "admin", wanted = filter.trim().toLowerCase();
  if (!all.length) return empty(isAdmin ? "There are no models. Pull one below, or run: swapper serve FOLDER" : "This key has no models.");
  const matches = (model) => [model.id, ...model.aliases].some((name) => name.toLowerCase().includes(wanted));
  const isActive = (model) => holdsMemory(model) || model.queued > 0;
  // In a long list, what is active must be in view.
  const rank = (model) => Number(all.length > SHORT_LIST && !isActive(model));
  const shown = all.filter(matches).sort((a, b) => rank(a) - rank(b));
  return shown.length ? shown.map((model) => row(model, sessionNames, isAdmin)) : empty("No model matches.");
}

function row(model, sessionNames, isAdmin) {
  const bytes = Object.values(model.memory).reduce((total, part) => total + part, 0);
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
        slot.busy ? "busy" : slot.session ? `${sessionNames.get(slot.session) ?? "another key's"} · ${count(slot.tokens)}` : isAdmin ? "empty" : "idle",
        ...slot.tags.map((tag) => `#${tag}`))))),
    h("div.row", {}, isAdmin && model.local && buttons(model)),
    model.reason && h(model.state === "failed" ? "p.note.bad" : "p.note.quiet", {}, model.state === "failed" ? model.reason : `${model.state === "parked" ? "Parked" : "Leaving"}, as ${model.reason}.`),
    model.degraded && h("p.note.bad", {}, `Degraded: ${model.degraded}.`),
    holdsMemory(model) && !model.snapshots.enabled && h("p.note.quiet", {}, `No snapshots: ${model.snapshots.reason}.`));
}

function buttons({ id, state, queued }) {
  const load = (label) => button(label, id, "POST", address("api", "models", "load", id), { whyNot: queued > 0 && `${id} is waiting for its turn already.` });
  const page = state === "ready"
    ? h("a.button", { href: `${address("upstream", ...id.split("/"))}/`, target: "_blank", "aria-label": `Page of ${id}` }, "Page")
    : button("Page", `of ${id}`, "GET", "", { whyNot: `Load ${id} first to open its page. That may unload another model.` });
  return [
    holdsMemory({ state }) ? button("Unload", id, "POST", address("api", "models", "unload", id)) : load("Load"),
    state === "parked" ? load("Wake") : page,
  ];
}
