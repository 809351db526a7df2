// The words that broke a cache.

import { h } from "./dom.js";
import { joined } from "./format.js";

const ALIKE_ENDING = 24; // characters

// Control characters are spelled out, as they may be all that differs, and some would turn the text around.
const spelled = (text) => text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) =>
  ({ "\n": "\\n", "\t": "\\t", "\r": "\\r" })[character] ?? `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

// Both texts are cut at one length, so after an insertion one goes on further. Returns where each has got to at the other's end.
function commonEnds(old, now, start) {
  const endWithin = (text, other) => {
    const tail = other.slice(-ALIKE_ENDING);
    for (let end = text.length; end - ALIKE_ENDING >= start; end--) {
      if (tail.every((character, at) => character === text[end - ALIKE_ENDING + at])) return end;
    }
    return 0;
  };
  const inOld = endWithin(old, now);
  return inOld ? [inOld, now.length] : [old.length, endWithin(now, old) || now.length];
}

// Both texts, with what lies between their common start and their common end marked.
export function difference({ message, role, before, after }) {
  const old = [...spelled(before)], now = [...spelled(after)];
  let start = 0;
  while (start < old.length && old[start] === now[start]) start++;
  let [oldEnd, nowEnd] = commonEnds(old, now, start);
  while (Math.min(oldEnd, nowEnd) > start && old[oldEnd - 1] === now[nowEnd - 1]) [oldEnd, nowEnd] = [oldEnd - 1, nowEnd - 1];
  const line = (label, tag, text, end) => [h("dt", {}, label), h("dd", {},
    text.slice(0, start).join(""), h(tag, {}, text.slice(start, end).join("")), text.slice(end).join(""))];
  const lines = before === after ? [line("At", "span", old, start)] : [line("Before", "del", old, oldEnd), line("After", "ins", now, nowEnd)];
  const place = joined(message && `message ${message}`, role && spelled(role));
  return h("dl.difference", {}, place && [h("dt", {}, "In"), h("dd.quiet", {}, place)], ...lines);
}
