// What has come of an action. It stays until it is closed, or that action is tried again.

import { byId, h, show } from "./dom.js";

const messages = new Map(); // by subject

function draw() {
  show(byId("notice-text"), [...new Set(messages.values())].map((message) => h("p", {}, message)));
  byId("notice").hidden = !messages.size;
}

// An empty message takes back the subject's last.
export function tell(subject, message) {
  if (message) messages.set(subject, message);
  else messages.delete(subject);
  draw();
}

function close() {
  messages.clear();
  draw();
}

byId("notice-close").addEventListener("click", close);
document.addEventListener("keydown", ({ key }) => key === "Escape" && close());
