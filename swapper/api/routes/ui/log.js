import { byId, keepingAtEnd } from "./dom.js";
import { address, ask } from "./server.js";

const KEPT_CHARACTERS = 60000;
let shown = null, end = 0;

// New lines are added as text of their own, so that a selection in the earlier ones stays.
export async function updateLog(afresh) {
  const log = byId("log"), source = byId("log-source").value || "proxy";
  const goesOn = source === shown && !afresh;
  const response = await ask(`${address("api", "logs", source)}?after=${goesOn ? end : 0}`);
  const lines = (await response.text()).replace(/\x1b\[[0-9;]*m/g, "").slice(-KEPT_CHARACTERS);
  [shown, end] = [source, response.headers.get("x-swapper-log-end")];
  keepingAtEnd(log, () => {
    if (!goesOn) log.replaceChildren();
    if (lines) log.append(lines);
    let excess = log.textContent.length - KEPT_CHARACTERS;
    while (excess > log.firstChild?.length && !getSelection().containsNode(log.firstChild, true)) {
      excess -= log.firstChild.length;
      log.firstChild.remove();
    }
  });
}
