// Pulling models. The server lists a pull once the hub has said what it has; until then, this does.

import { perform } from "./actions.js";
import { button, byId, h } from "./dom.js";
import { updateSoon } from "./feed.js";
import { joined, size } from "./format.js";
import { address } from "./server.js";
import { act } from "./tickets.js";

const asked = new Map(); // by the name as it was typed

async function pull(name) {
  if (asked.get(name)?.state === "asking") return;
  const entry = { name, state: "asking", message: "Asking the hub what it has.", isStopped: false };
  asked.set(name, entry);
  updateSoon();
  const { error } = await act("POST", address("models"), { model: name });
  if (error) {
    Object.assign(entry, { state: "failed", message: error.message });
    byId("pull-name").value ||= name;
  } else {
    if (entry.isStopped) await perform("POST", address("models", "unload"), { model: name });
    asked.delete(name);
  }
  updateSoon();
}

function stopAsking(name) {
  Object.assign(asked.get(name) ?? {}, { isStopped: true, message: "Stopping, as soon as the hub answers." });
  updateSoon();
}

export const pulls = (status) => [
  ...[...asked.values()].reverse().map((entry) => row(entry, `asked ${entry.name}`)),
  ...status.pulls.map((entry) => row(entry, entry.name)),
];

function row({ name, state, bytes, total_bytes: total, message }, key) {
  const progress = { running: `${size(bytes)} of ${size(total)}`, done: `Pulled, ${size(total)}` }[state];
  return h("div.item", { "data-key": key },
    h("div.grow", {},
      h("p.name", {}, name),
      state === "failed" ? h("p.bad", { role: "alert" }, message) : h("p.quiet", {}, joined(progress, message)),
      ["asking", "running"].includes(state) && h("progress", { value: bytes, max: total, "aria-label": `Pulling ${name}` })),
    state === "asking" && h("button", { type: "button", "aria-label": `Stop pulling ${name}`, "data-asked": name }, "Stop"),
    state === "running" && button("Stop", `pulling ${name}`, "POST", address("models", "unload"), { body: { model: name } }));
}

export function setUpPulls() {
  byId("pull").addEventListener("submit", (event) => {
    event.preventDefault();
    const name = byId("pull-name").value.trim();
    byId("pull-name").value = "";
    if (name) pull(name);
  });
  byId("pulls").addEventListener("click", ({ target }) => target.dataset.asked && stopAsking(target.dataset.asked));
}
