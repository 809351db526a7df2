import { setUpChat } from "./chat.js";
import { byId, show } from "./dom.js";
import { followLog } from "./log.js";
import * as panels from "./panels.js";
import { address, ask, events, pause, useKey } from "./server.js";
import { timeline } from "./timeline.js";

const KEPT_REQUESTS = 1000, KEPT_CHANGES = 2000;
const seen = { status: null, requests: [], changes: [], sessions: [] };

function render() {
  const { status, sessions } = seen;
  const names = status.models.map((model) => [model.id, model.id]);
  byId("node").textContent = status.node;
  Object.assign(byId("paused"), { hidden: !status.paused, textContent: panels.pause(status) });
  show(byId("totals"), panels.totals(status));
  show(byId("timeline"), timeline(seen, byId("span").value));
  show(byId("queue"), panels.queue(status));
  show(byId("memory"), panels.memory(status));
  byId("cluster").hidden = !status.nodes;
  if (status.nodes) show(byId("nodes"), panels.nodes(status));
  show(byId("models"), panels.models(status, byId("filter").value, sessions));
  show(byId("requests"), panels.requests(seen.requests));
  show(byId("sessions"), panels.sessions(sessions));
  show(byId("chat-model"), panels.options(names));
  show(byId("log-source"), panels.options([["proxy", "swapper"], ...names.filter((_, at) => status.models[at].local)]));
}

async function readSessions() {
  seen.sessions = (await (await ask(address("api", "sessions"))).json()).sessions;
}

function setConnection(text, isLive = false) {
  byId("connection").textContent = text;
  byId("connection").className = isLive ? "live" : "";
}

async function followFeed() {
  const response = await ask(address("api", "live"));
  Object.assign(seen, { requests: [], changes: [] });
  byId("sign-in").hidden = true;
  document.querySelector("main").hidden = false;
  setConnection("Live", true);
  followLog();
  let before = null;
  for await (const { status, requests, changes } of events(response)) {
    seen.status = status;
    seen.requests = [...seen.requests, ...requests].slice(-KEPT_REQUESTS);
    seen.changes = [...seen.changes, ...changes].slice(-KEPT_CHANGES);
    const caches = JSON.stringify([{ ...status.snapshots, memory: status.snapshots.memory.bytes }, status.models.map((model) => model.slots)]);
    if (caches !== before) await readSessions();
    before = caches;
    render();
  }
}

function askForKey(wasWrong) {
  setConnection("Not signed in");
  document.querySelector("main").hidden = true;
  byId("sign-in").hidden = false;
  byId("key-error").hidden = !wasWrong;
  byId("key").focus();
  return new Promise((resolve) => {
    byId("sign-in").onsubmit = (event) => {
      event.preventDefault();
      resolve(useKey(byId("key").value.trim()));
    };
  });
}

let noticeTimer;
function tell(message) {
  Object.assign(byId("notice"), { textContent: message, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (byId("notice").hidden = true), 15000);
}

document.addEventListener("click", ({ target }) => {
  const { method, path } = target.dataset;
  if (target.id === "notice") target.hidden = true;
  if (method) ask(path, { method }).catch((error) => tell(error.message));
});
byId("filter").addEventListener("input", render);
byId("span").addEventListener("change", render);
byId("log-source").addEventListener("change", followLog);
setUpChat();

for (let hasAsked = false; ; ) {
  try {
    await followFeed();
  } catch (error) {
    if (error.status === 401) {
      await askForKey(hasAsked);
      hasAsked = true;
      continue;
    }
    if (error.status) tell(error.message);
  }
  setConnection("Reconnecting");
  await pause(1);
}
