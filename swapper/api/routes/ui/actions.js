// What the buttons do.

import { byId } from "./dom.js";
import { seen, updateSoon } from "./feed.js";
import { tell } from "./notice.js";
import { NO_ANSWER, address } from "./server.js";
import { wasMeantForAnother } from "./steady.js";
import { act } from "./tickets.js";

const PAUSE = address("api", "pause");
const underWay = new Set();
const aboutPause = new Set(); // the subjects whose messages hold only while it lasts

export function takeBackPauseMessages() {
  for (const subject of aboutPause) tell(subject, "");
  aboutPause.clear();
}

export async function perform(method, path, body) {
  const subject = JSON.stringify([path, body]);
  if (seen.isStale) return tell("connection", NO_ANSWER);
  if (underWay.has(subject)) return;
  underWay.add(subject);
  tell(subject, "");
  updateSoon();
  const { error, warning, left = [] } = await act(method, path, body, () => underWay.delete(subject));
  underWay.delete(subject);
  if (error ? error.code === "paused" : path === PAUSE) aboutPause.add(subject);
  else aboutPause.delete(subject);
  const refusal = error?.code === "cancelled" ? "" : error?.message;
  tell(subject, [refusal, warning, ...left].filter(Boolean).join(" "));
  updateSoon();
}

function onClick(event) {
  const { target, detail: clicks } = event;
  const { method, path, body } = target.dataset;
  // By the second click of a double click, another button may be under the pointer.
  if (!method || clicks > 1) return;
  if (wasMeantForAnother(event)) return tell("click", "The list had just moved, so nothing was done. Try again.");
  if (target.ariaDisabled === "true") return tell("click", target.title);
  tell("click", "");
  perform(method, path, body && JSON.parse(body));
}

export function setUpActions() {
  document.addEventListener("click", onClick);
  byId("pause").addEventListener("submit", (event) => {
    event.preventDefault();
    perform("POST", PAUSE, { for: byId("pause-for").value || null });
  });
}
