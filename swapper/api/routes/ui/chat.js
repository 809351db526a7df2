import { byId, h, keepingAtEnd } from "./dom.js";
import { address, ask, events, explain } from "./server.js";

let messages = [];
let running = null;

function showRunning() {
  byId("chat-send").ariaDisabled = Boolean(running);
  byId("chat-stop").disabled = !running;
}

async function send(content) {
  const log = byId("chat-log"), reply = h("p.assistant");
  const turn = [...messages, { role: "user", content }];
  log.append(h("p.user", {}, content), reply);
  log.scrollTop = log.scrollHeight;
  running = new AbortController();
  showRunning();
  let answer = "", reasoning = "", frame = 0;
  // Reasoning shows until the answer begins. Drawing each token of a fast reply would freeze the page.
  const draw = () => {
    frame = 0;
    keepingAtEnd(log, () => (reply.textContent = answer || reasoning));
  };
  try {
    const body = { model: byId("chat-model").value, messages: turn, stream: true };
    const response = await ask(address("v1", "chat", "completions"), { method: "POST", body, signal: running.signal });
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices?.[0]?.delta ?? {};
      answer += delta.content ?? "";
      reasoning += delta.reasoning_content ?? "";
      frame ||= requestAnimationFrame(draw);
    }
  } catch (error) {
    const note = error.name === "AbortError" ? h("p.quiet", {}, "Stopped.") : h("p.bad", {}, explain(error));
    if (reply.isConnected) keepingAtEnd(log, () => log.append(note));
  }
  if (!answer) reply.remove();
  else if (reply.isConnected) messages = [...turn, { role: "assistant", content: answer }];
  running = null;
  showRunning();
}

export function setUpChat() {
  byId("chat").addEventListener("submit", (event) => {
    event.preventDefault();
    const input = byId("chat-text");
    if (!running && input.value.trim()) {
      send(input.value);
      input.value = "";
    }
  });
  byId("chat-stop").addEventListener("click", () => running?.abort());
  byId("chat-clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    byId("chat-log").replaceChildren();
  });
}
