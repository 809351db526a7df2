// What the buttons and forms do.

import { byId } from "./dom.js";
import { seen, updateSoon } from "./feed.js";
import { tell } from "./notice.js";
import { NO_ANSWER, act, address, ask, explain } from "./server.js";

const PULL_PATIENCE = 120; // seconds, for the hub to say what it has
const underWay = new Set();

async function once(name, action) {
  if (seen.isStale) return tell(NO_ANSWER);
  if (underWay.has(name)) return;
  underWay.add(name);
  tell("");
  updateSoon();
  await action().catch((error) => tell(explain(error)));
  underWay.delete(name);
  updateSoon();
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    once(id, action);
  });
}

export function setUpActions() {
  document.addEventListener("click", ({ target, detail: clicks }) => {
    const { method, path, body } = target.dataset;
    // By the second click of a double click, another button may be under the pointer.
    if (!method || clicks > 1) return;
    if (target.ariaDisabled === "true") tell(target.title);
    else once(`${path} ${body}`, () => act(method, path, body && JSON.parse(body)));
  });
  onSubmit("pause", () => act("POST", address("api", "pause"), { for: byId("pause-for").value || null }));
  onSubmit("pull", async () => {
    const input = byId("pull-name"), signal = AbortSignal.timeout(PULL_PATIENCE * 1000);
    await ask(address("models"), { method: "POST", body: { model: input.value.trim() }, signal });
    input.value = "";
  });
}
