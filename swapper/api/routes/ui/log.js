import { byId, keepingAtEnd } from "./dom.js";
import { address, readText, withQuery } from "./server.js";

const KEPT_CHARACTERS = 60000, FIRST_LINES = 300;
let shown = null, end = 0;

// New lines are added as text of their own, so that a selection in the earlier ones stays.
export async function updateLog(afresh) {
  const log = byId("log"), source = byId("log-source").value || "proxy";
  const goesOn = source === shown && !afresh;
  const { text, headers } = await readText(withQuery(address("api", "logs", source), goesOn ? { after: end } : { lines: FIRST_LINES }));
  const lines = text.replace(/\x1b\[[0-9;]*m/g, "").slice(-KEPT_CHARACTERS);
  shown = source;
  end = headers.get("x-swapper-log-end");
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

// For a key that is no longer an admin's.
export const clearLog = () => byId("log").replaceChildren();
