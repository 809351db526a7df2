// The list of cached conversations.

import { button, byId, empty, h } from "./dom.js";
import { updateSoon } from "./feed.js";
import { ago, joined, plural, size } from "./format.js";
import { address, read, withQuery } from "./server.js";
import { showRows } from "./steady.js";

const PAGE = 100;
const OLDEST_LIST = 30; // seconds; an edit of the config may change why one is unusable, and nothing else

let latest = [], found = [], limit = PAGE, readFor = null, readAt = 0;

const search = () => byId("session-search").value.trim();
const list = async (fields) => (await read(withQuery(address("api", "sessions"), { limit: limit + 1, ...fields }))).sessions;

export async function updateConversations({ now, snapshots, totals, models }, afresh) {
  const signs = JSON.stringify([
    search(), limit, snapshots.count, snapshots.bytes, snapshots.unusable_count, totals.requests, models.map(({ id, slots }) => [id, slots]),
  ]);
  if (!afresh && signs === readFor && (document.hidden || now - readAt < OLDEST_LIST)) return;
  latest = await list({});
  found = search() ? await list({ search: search() }) : latest;
  readFor = signs;
  readAt = now;
}

// By id, for the slots.
export const shortNames = () => new Map(latest.map(({ id, session, opening }) => [id, session ?? opening.replace(/^(.{16}).+/u, "$1…")]));

export function showConversations(now) {
  const rows = found.slice(0, limit).map((session) => row(session, now));
  showRows(byId("sessions"), rows.length ? rows : empty(search() ? "No conversation matches." : "No conversation is cached."));
  byId("more-sessions").hidden = found.length <= limit;
}

function row(session, now) {
  const { id, opening, model, tokens, slot, bytes, memory_bytes: inRam, last_used: used } = session;
  const name = session.session ?? (opening || id);
  return h("div.item", { "data-key": id },
    h("div", {},
      h("p.name", { title: id }, name),
      session.session && opening && h("p", {}, opening),
      h("p.quiet", { title: new Date(used * 1000).toLocaleString() }, joined(
        model ?? "an earlier command", ago(now - used), `${session.tokens_exact ? "" : "at most "}${plural(tokens, "token")}`,
        slot !== null && `loaded in slot ${slot}`, inRam && `${size(inRam)} in RAM`, bytes > inRam && `${size(bytes - inRam)} on disk`,
        session.unusable && `unusable, as ${session.unusable}`))),
    button("Forget", name, "DELETE", address("api", "sessions", id)));
}

export function setUpConversations() {
  byId("session-search").addEventListener("input", updateSoon);
  byId("more-sessions").addEventListener("click", () => {
    limit += PAGE;
    updateSoon();
  });
}
