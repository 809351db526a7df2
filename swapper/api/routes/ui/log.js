import { byId, keepingAtEnd } from "./dom.js";
import { address, ask, text } from "./server.js";

const KEPT_CHARACTERS = 60000;
let following = null;

export async function followLog() {
  following?.abort();
  following = new AbortController();
  const { signal } = following, log = byId("log");
  let kept = (log.textContent = "");
  try {
    const response = await ask(address("logs", "stream", byId("log-source").value || "proxy"), { signal });
    for await (const chunk of text(response)) {
      kept = (kept + chunk.replace(/\x1b\[[0-9;]*m/g, "")).slice(-KEPT_CHARACTERS);
      keepingAtEnd(log, () => (log.textContent = kept));
    }
  } catch {
    // It is followed again when the feed reconnects, and that shows the failure.
  }
}
