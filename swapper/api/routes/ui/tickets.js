// Asking the server to do something, and learning how it has ended, however long that takes.
// The server's part, with the reasons, is in guards/tickets.py.

import { ask, explain } from "./server.js";

const PATIENCE = 1.5; // seconds for which an action may hold a connection
const UNKNOWN = { error: { message: "swapper did not say how that ended. Check it, and try again." } };
const awaited = new Map(); // what takes each ticket's outcome

// Gives `{error, warning, left}`, each if there is one. `onSlow` hears that this will take a while.
export async function act(method, path, body, onSlow = () => {}) {
  const ticket = Math.random().toString(36).slice(2);
  try {
    const response = await ask(path, { method, body, headers: { "x-swapper-ticket": ticket }, signal: AbortSignal.timeout(PATIENCE * 1000) });
    return await response.json().catch(() => ({})); // some reply with a plain "OK"
  } catch (error) {
    if (error.name !== "TimeoutError") return { error: { code: error.code, message: explain(error) } };
  }
  onSlow();
  return new Promise((resolve) => awaited.set(ticket, resolve));
}

export const openTickets = () => [...awaited.keys()];

// An outcome is null while its action goes on, and absent if the server doesn't know of it.
export function settle(tickets, outcomes) {
  for (const ticket of tickets.filter((ticket) => outcomes[ticket] !== null)) {
    awaited.get(ticket)(outcomes[ticket] ?? UNKNOWN);
    awaited.delete(ticket);
  }
}
