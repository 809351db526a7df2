import { byId, h, keepingAtEnd, options, show } from "./dom.js";
import { updateSoon } from "./feed.js";
import { address, ask, events, explain, read } from "./server.js";

const LOOK_INTERVAL = 5, LOOK_PATIENCE = 30; // seconds

let messages = [];
let running = null;
let offer = { models: [], default: null };
let looking = null, lookedAt = -Infinity, lookedFor = null;
let isModelSettled = false; // once someone has begun to use the chat, only they change it

// Asking also makes the server look for new models, so a hidden tab doesn't, and disks can sleep.
export function updateChatModels(status, afresh) {
  const signs = JSON.stringify(status.models.map(({ id, kind }) => [id, kind]));
  const isOld = !document.hidden && status.now - lookedAt > LOOK_INTERVAL;
  if (looking || !(afresh || isOld || signs !== lookedFor)) return;
  lookedAt = status.now;
  lookedFor = signs;
  looking = read(address("api", "updates", "models"), LOOK_PATIENCE)
    .then((answer) => takeOffer(answer, status))
    .catch(() => {}) // the feed tells what is wrong, and this is asked again
    .finally(() => (looking = null));
}

function takeOffer(answer, { models }) {
  if (JSON.stringify(answer) !== JSON.stringify(offer)) updateSoon();
  offer = answer;
  const select = byId("chat-model");
  const isKept = isModelSettled && offer.models.includes(select.value);
  show(select, options(offer.models.map((name) => [name, name])));
  const known = models.filter(({ id, kind }) => kind === "chat" && offer.models.includes(id));
  const likeliest = known.find(({ state }) => state === "ready") ?? known[0];
  if (!isKept) select.value = offer.default ?? likeliest?.id ?? offer.models[0];
}

function setRunning(controller) {
  running = controller;
  byId("chat-send").ariaDisabled = Boolean(running);
  byId("chat-stop").ariaDisabled = !running;
}

// Fills in `reply` as it comes, and calls `onPiece` after each piece.
async function receive(turn, reply, onPiece) {
  if (!offer.models.length) await looking;
  const body = { model: byId("chat-model").value, messages: turn, stream: true };
  const response = await ask(address("v1", "chat", "completions"), { method: "POST", body, signal: running.signal });
  for await (const event of events(response)) {
    if (event.error) throw Object.assign(new Error(event.error.message), { code: event.error.code });
    const choice = event.choices?.[0];
    reply.answer += choice?.delta?.content ?? "";
    reply.reasoning += choice?.delta?.reasoning_content ?? "";
    reply.end = choice?.finish_reason ?? reply.end;
    onPiece();
  }
}

// What to say under a reply, if anything.
function noteOn({ answer, reasoning, end }, error) {
  if (error?.name === "AbortError") return h("p.quiet", {}, "Stopped.");
  if (error?.code === "cancelled") return h("p.quiet", {}, "Cancelled.");
  if (error) return h("p.bad", {}, `${answer || reasoning ? "" : "Not answered. "}${explain(error)}`);
  if (end === "length") return h("p.quiet", {}, "The reply was cut, as it reached its limit of tokens or the end of the context.");
  return answer ? null : h("p.quiet", {}, "The model ended without an answer.");
}

async function send(content) {
  const log = byId("chat-log");
  const thoughts = h("p");
  const reasoning = h("details.reasoning", { open: "" }, h("summary", {}, "Reasoning"), thoughts);
  const answer = h("p.assistant");
  log.append(h("p.user", {}, content), answer);
  log.scrollTop = log.scrollHeight;
  const turn = [...messages, { role: "user", content }];
  const reply = { answer: "", reasoning: "", end: null };
  let frame = 0;
  const draw = () => keepingAtEnd(log, () => {
    frame = 0;
    if (reply.reasoning && !reasoning.isConnected) answer.before(reasoning);
    if (reply.answer && !answer.textContent) reasoning.open = false;
    thoughts.textContent = reply.reasoning;
    answer.textContent = reply.answer;
  });

  setRunning(new AbortController());
  // Drawing each token of a fast reply would freeze the page.
  const error = await receive(turn, reply, () => (frame ||= requestAnimationFrame(draw))).catch((caught) => caught);
  setRunning(null);
  cancelAnimationFrame(frame);
  if (!answer.isConnected) return; // the chat has been cleared
  draw();
  keepingAtEnd(log, () => log.append(noteOn(reply, error) ?? ""));
  if (!reply.answer) answer.remove();
  if (reply.answer || !error) messages = [...turn, { role: "assistant", content: reply.answer }];
  else byId("chat-text").value ||= content; // so that it can be sent again
}

export function setUpChat() {
  for (const id of ["chat-model", "chat-text"]) byId(id).addEventListener("input", () => (isModelSettled = true));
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
