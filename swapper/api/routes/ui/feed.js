// Keeps `seen` up to date, and tells when it no longer is.

import { address, read, withQuery } from "./server.js";
import { openTickets, settle } from "./tickets.js";

const KEPT_REQUESTS = 1000, KEPT_CHANGES = 2000;
const BUSY_INTERVAL = 0.25, IDLE_INTERVAL = 1, HIDDEN_INTERVAL = 5; // seconds

export const seen = { status: null, requests: [], changes: [], ahead: [], isClosing: false, isStale: false };
let next = "[]", wake = () => {}, isDue = false;

// Returns whether all that was seen before is void, as after a restart or a change of the key's role.
export async function update() {
  isDue = false;
  const tickets = openTickets();
  const news = await read(withQuery(address("api", "updates"), [["after", next], ...tickets.map((ticket) => ["ticket", ticket])]));
  const before = news.is_first ? { requests: [], changes: [], ahead: [] } : seen;
  Object.assign(seen, {
    status: news.status,
    isClosing: news.is_closing,
    requests: [...before.requests, ...news.requests].slice(-KEPT_REQUESTS),
    changes: [...before.changes, ...news.changes].slice(-KEPT_CHANGES),
    ahead: [...before.ahead, ...news.ahead].slice(-KEPT_CHANGES),
  });
  next = news.next;
  settle(tickets, news.outcomes);
  return news.is_first;
}

export function updateSoon() {
  isDue = true;
  wake();
}

function interval() {
  if (isDue) return 0;
  if (document.hidden) return HIDDEN_INTERVAL;
  const { queue = [], running = [], pulls = [] } = seen.status ?? {};
  const isBusy = queue.length || running.length || openTickets().length || pulls.some((pull) => pull.state === "running");
  return isBusy && !seen.isStale ? BUSY_INTERVAL : IDLE_INTERVAL;
}

export const untilDue = () => new Promise((resolve) => setTimeout((wake = resolve), interval() * 1000));

document.addEventListener("visibilitychange", updateSoon);
