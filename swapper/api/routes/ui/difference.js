// The words that broke a cache.

import { h } from "./dom.js";
import { joined } from "./format.js";

const ALIKE = 6; // words, spaces and signs in a row, by which two texts are in step again
const SHOWN_AFTER = 12; // of those, after the change
const segmenter = new Intl.Segmenter("en", { granularity: "word" });
const drawn = new WeakMap();

// Control characters are spelled out, as they may be all that differs, and some would turn the text around.
const spelled = (text) => text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) =>
  ({ "\n": "\\n", "\t": "\\t", "\r": "\\r" })[character] ?? `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

const wordsOf = (text) => Array.from(segmenter.segment(text), ({ segment }) => spelled(segment));

// Where the first change ends in each. Both are cut at one length, and the cache holds a reply too, so their ends say little.
function endsOfChange(old, now, start) {
  const stretch = (words, from) => words.slice(from, from + ALIKE).join("\0");
  for (let changed = 1; changed <= old.length + now.length - 2 * start; changed++) {
    for (let oldEnd = start; oldEnd <= start + changed; oldEnd++) {
      const nowEnd = 2 * start + changed - oldEnd;
      if (oldEnd < old.length && old[oldEnd] === now[nowEnd] && stretch(old, oldEnd) === stretch(now, nowEnd)) return [oldEnd, nowEnd];
    }
  }
  return [old.length, now.length];
}

const rest = (words) => words.slice(0, SHOWN_AFTER).join("") + (words.length > SHOWN_AFTER ? "…" : "");

function draw({ message, role, before, after }) {
  const old = wordsOf(before), now = wordsOf(after);
  let start = 0;
  while (start < old.length && old[start] === now[start]) start++;
  const [oldEnd, nowEnd] = endsOfChange(old, now, start);
  const line = (label, tag, words, end) => [h("dt", {}, label), h("dd", {},
    words.slice(0, start).join(""), h(tag, {}, words.slice(start, end).join("")), rest(words.slice(end)))];
  const lines = before === after ? [line("At", "span", old, old.length)] : [line("Before", "del", old, oldEnd), line("After", "ins", now, nowEnd)];
  const place = joined(message && `message ${message}`, role && spelled(role));
  return h("dl.difference", {}, place && [h("dt", {}, "In"), h("dd.quiet", {}, place)], ...lines);
}

// Both texts, with the first change marked.
export function difference(found) {
  if (!drawn.has(found)) drawn.set(found, draw(found));
  return drawn.get(found).cloneNode(true);
}
