import { setUpActions, takeBackPauseMessages } from "./actions.js";
import { setUpChat, updateChatModels } from "./chat.js";
import { setUpConversations, shortNames, showConversations, updateConversations } from "./conversations.js";
import { byId, options, show, whenChanged } from "./dom.js";
import { seen, untilDue, update, updateSoon } from "./feed.js";
import { clock } from "./format.js";
import { clearLog, updateLog } from "./log.js";
import { models } from "./models.js";
import { tell } from "./notice.js";
import * as panels from "./panels.js";
import { pulls, setUpPulls } from "./pulls.js";
import { setUpReadout } from "./readout.js";
import { requests } from "./requests.js";
import { explain, hasKey, useKey } from "./server.js";
import { leave, signOut } from "./sign-out.js";
import { showRows, steadily } from "./steady.js";
import { doneAhead, timeline } from "./timeline.js";
import { setUpUsage, showUsage, updateUsage } from "./usage.js";

const isAdmin = () => seen.status.key.role === "admin";
const refreshReadout = setUpReadout(byId("timeline"), byId("timeline-readout"));

function render() {
  const { status } = seen;
  const logs = status.models.filter((model) => model.local).map(({ id }) => [id, id]);
  byId("node").textContent = status.node;
  byId("who").textContent = hasKey() ? [status.key.name, status.key.role].filter(Boolean).join(" · ") : "";
  byId("sign-out").hidden = !hasKey();
  document.body.classList.toggle("as-user", !isAdmin());
  byId("closing").hidden = !seen.isClosing;
  if (!status.paused && !byId("paused").hidden) takeBackPauseMessages();
  byId("paused").hidden = !status.paused;
  byId("cluster").hidden = !status.nodes;
  show(byId("paused"), panels.pause(status));
  show(byId("totals"), panels.totals(status));
  show(byId("timeline"), timeline(seen, byId("span").value));
  refreshReadout();
  byId("done-ahead").textContent = doneAhead(status);
  showRows(byId("queue"), panels.queue(status));
  show(byId("memory"), panels.memory(status), panels.snapshots(status));
  if (status.nodes) show(byId("nodes"), panels.nodes(status));
  showRows(byId("models"), models(status, byId("filter").value, shortNames()));
  showRows(byId("pulls"), isAdmin() ? pulls(status) : []);
  const view = byId("request-view").value;
  whenChanged(byId("requests"), [seen.requests.at(-1), view], () => show(byId("requests"), requests(seen.requests, view)));
  showUsage();
  showConversations(status.now);
  show(byId("log-source"), options([["proxy", "swapper"], ...logs]));
}

function setConnection(text, problem = "") {
  if (!problem) tell("connection", "");
  seen.isStale = Boolean(problem);
  if (byId("connection").textContent !== text) Object.assign(byId("connection"), { textContent: text, className: text === "Live" ? "live" : "" });
  const since = seen.status ? ` These figures are from ${clock(seen.status.now)}.` : "";
  const message = problem && `${problem}${since} The page keeps trying.`;
  if (byId("stale").textContent !== message) Object.assign(byId("stale"), { textContent: message, hidden: !problem });
  document.body.classList.toggle("stale", seen.isStale);
  if (problem) byId("closing").hidden = true;
}

function askForKey() {
  setConnection("Not signed in");
  byId("sign-in").hidden = false;
  byId("key-error").hidden = !hasKey();
  byId("key").focus();
  return new Promise((resolve) => {
    byId("sign-in").onsubmit = (event) => {
      event.preventDefault();
      resolve(useKey(byId("key").value.trim()));
      byId("key").value = "";
    };
  });
}

let afresh = true; // until every part has started afresh, as any of them may fail

async function refresh() {
  afresh = (await update()) || afresh;
  updateChatModels(seen.status, afresh);
  updateUsage(seen.status);
  await updateConversations(seen.status, afresh);
  byId("sign-in").hidden = true;
  for (const part of document.querySelectorAll("main, nav")) part.hidden = false;
  steadily(render);
  if (isAdmin()) await updateLog(afresh);
  else clearLog();
  afresh = false;
}

for (const id of ["filter", "span", "request-view"]) byId(id).addEventListener("input", render);
byId("log-source").addEventListener("change", updateSoon);
byId("sign-out").addEventListener("click", signOut);
setUpActions();
setUpChat();
setUpConversations();
setUpPulls();
setUpUsage();

for (;;) {
  try {
    await refresh();
    setConnection(seen.isClosing ? "Shutting down" : "Live");
  } catch (error) {
    if (error.status === 401 && seen.status) break; // the key has been removed
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    if (error instanceof TypeError && !/fetch|network|load failed/i.test(error.message)) reportError(error);
    setConnection("No answer", seen.isClosing ? "swapper has shut down." : explain(error));
  }
  await untilDue();
}
leave();
