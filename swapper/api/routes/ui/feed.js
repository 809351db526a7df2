// Keeps `seen` up to date, and tells when it no longer is.

import { address, read } from "./server.js";

const KEPT_REQUESTS = 1000, KEPT_CHANGES = 2000, LISTED_SESSIONS = 100;
const BUSY_INTERVAL = 0.25, IDLE_INTERVAL = 1, HIDDEN_INTERVAL = 5; // seconds

export const seen = { status: null, requests: [], changes: [], ahead: [], sessions: [], isStale: false };
let next = "[]", caches = null, wake = () => {}, isDue = false;

// Returns whether the server is new to this page, as it is after a restart.
export async function update() {
  isDue = false;
  const news = await read(`${address("api", "updates")}?after=${encodeURIComponent(next)}`);
  const { status, is_first: isFirst } = news;
  const now = JSON.stringify([status.snapshots.count, status.snapshots.bytes, status.totals.requests, status.models.map((model) => model.slots)]);
  if (isFirst || now !== caches) seen.sessions = (await read(`${address("api", "sessions")}?limit=${LISTED_SESSIONS}`)).sessions;
  Object.assign(seen, {
    status,
    requests: [...(isFirst ? [] : seen.requests), ...news.requests].slice(-KEPT_REQUESTS),
    changes: [...(isFirst ? [] : seen.changes), ...news.changes].slice(-KEPT_CHANGES),
    ahead: [...(isFirst ? [] : seen.ahead), ...news.ahead].slice(-KEPT_CHANGES),
  });
  [next, caches] = [news.next, now];
  return isFirst;
}

export function updateSoon() {
  isDue = true;
  wake();
}

export function untilDue() {
  const { queue = [], running = [], pulls = [] } = seen.status ?? {};
  const isBusy = !seen.isStale && (queue.length || running.length || pulls.some((pull) => pull.state === "running"));
  const seconds = isDue ? 0 : document.hidden ? HIDDEN_INTERVAL : isBusy ? BUSY_INTERVAL : IDLE_INTERVAL;
  return new Promise((resolve) => setTimeout((wake = resolve), seconds * 1000));
}

document.addEventListener("visibilitychange", updateSoon);
