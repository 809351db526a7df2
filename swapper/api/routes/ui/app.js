import { setUpActions } from "./actions.js";
import { setUpChat } from "./chat.js";
import { byId, keepingUnderPointer, show } from "./dom.js";
import { seen, untilDue, update, updateSoon } from "./feed.js";
import { clock } from "./format.js";
import { updateLog } from "./log.js";
import { models, pulls } from "./models.js";
import { tell } from "./notice.js";
import * as panels from "./panels.js";
import { NO_ANSWER, explain, hasKey, useKey } from "./server.js";
import { leave, signOut } from "./sign-out.js";
import { doneAhead, timeline } from "./timeline.js";

const isAdmin = () => seen.status.key.role === "admin";

function render() {
  const { status, sessions } = seen;
  const names = status.models.map((model) => [model.id, model.id]);
  const listed = byId("models").matches(":hover") ? [...byId("models").children].map((row) => row.dataset.key) : [];
  byId("node").textContent = status.node;
  byId("who").textContent = hasKey() ? [status.key.name, status.key.role].filter(Boolean).join(" · ") : "";
  byId("sign-out").hidden = !hasKey();
  document.body.classList.toggle("as-user", !isAdmin());
  byId("paused").hidden = !status.paused;
  byId("cluster").hidden = !status.nodes;
  show(byId("paused"), panels.pause(status));
  show(byId("totals"), panels.totals(status));
  show(byId("timeline"), timeline(seen, byId("span").value));
  byId("done-ahead").textContent = doneAhead(status);
  show(byId("queue"), panels.queue(status));
  show(byId("memory"), panels.memory(status), panels.snapshots(status));
  if (status.nodes) show(byId("nodes"), panels.nodes(status));
  show(byId("models"), models(status, byId("filter").value, sessions, listed));
  show(byId("pulls"), pulls(status));
  show(byId("requests"), panels.requests(seen.requests));
  show(byId("sessions"), panels.sessions(sessions, status.now));
  show(byId("chat-model"), panels.options(names));
  show(byId("log-source"), panels.options([["proxy", "swapper"], ...names.filter((_, at) => status.models[at].local)]));
}

function setConnection(text, problem = "") {
  if (seen.isStale && !problem && byId("notice-text").textContent === NO_ANSWER) tell("");
  seen.isStale = Boolean(problem);
  Object.assign(byId("connection"), { textContent: text, className: text === "Live" ? "live" : "" });
  const since = seen.status ? ` These figures are from ${clock(seen.status.now)}.` : "";
  const message = problem && `${problem}${since} The page keeps trying.`;
  if (byId("stale").textContent !== message) Object.assign(byId("stale"), { textContent: message, hidden: !problem });
  document.body.classList.toggle("stale", seen.isStale);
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

byId("filter").addEventListener("input", render);
byId("span").addEventListener("change", render);
byId("log-source").addEventListener("change", updateSoon);
byId("sign-out").addEventListener("click", signOut);
setUpActions();
setUpChat();

for (;;) {
  try {
    const isFirst = await update();
    byId("sign-in").hidden = true;
    document.querySelector("main").hidden = false;
    keepingUnderPointer(render);
    if (isAdmin()) await updateLog(isFirst);
    setConnection("Live");
  } catch (error) {
    if (error.status === 401 && seen.status) break; // the key has been removed
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    if (error instanceof TypeError && !/fetch|network|load failed/i.test(error.message)) reportError(error);
    setConnection("No answer", explain(error));
  }
  await untilDue();
}
leave();
