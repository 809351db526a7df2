// The page changes by itself, and what someone is about to click, tap or press must stay put.

import { h, show } from "./dom.js";

const ROW = ".rows > [data-key]";
const REACTION_TIME = 700; // milliseconds

let input = "keyboard"; // what was used last: that, "mouse", "touch" or "pen"
let touched = null;
let vacated = []; // the places that buttons have just left

for (const kind of ["pointermove", "pointerdown"]) {
  document.addEventListener(kind, ({ pointerType, target }) => {
    input = pointerType;
    touched = target.closest(ROW);
  });
}
document.addEventListener("keydown", () => (input = "keyboard"));

// A phone goes on matching :hover long after a tap, so that counts only for a mouse.
function rowInUse() {
  if (input === "mouse") return document.querySelector(`${ROW}:hover`);
  return input === "keyboard" ? document.activeElement.closest(ROW) : touched;
}

// Shows a list of keyed rows. While one is in use, the list keeps its order, new rows go below that
// one, and a row that goes from its place or above leaves a gap.
export function showRows(list, wanted) {
  const rows = [wanted].flat().filter(Boolean);
  const old = [...list.children];
  const end = old.indexOf(rowInUse()) + 1;
  for (const row of rows) row.tabIndex = -1;
  if (!end) return show(list, rows);
  const byKey = new Map(rows.map((row) => [row.dataset.key, row]));
  const above = old.slice(0, end).map((row) => byKey.get(row.dataset.key) ?? gapFor(row));
  const below = old.slice(end).map((row) => byKey.get(row.dataset.key));
  const placed = new Set([...above, ...below]);
  show(list, above, rows.filter((row) => !placed.has(row)), below);
}

const gapFor = (row) => h("div.gone", {
  "data-key": row.dataset.key, tabindex: -1, style: { height: `${row.getBoundingClientRect().height}px` },
}, row.parentElement.dataset.gone);

const topOf = (element) => element.getBoundingClientRect().top;

// Each of these notes how things are, and returns what to do once the page has changed.

function keepUnderMouse() {
  const row = input === "mouse" && rowInUse();
  if (!row) return () => {};
  const list = row.parentElement;
  const top = topOf(row);
  const inList = top - topOf(list);
  return () => {
    if (!row.isConnected) return;
    list.scrollBy(0, Math.round(topOf(row) - topOf(list) - inList));
    window.scrollBy(0, Math.round(topOf(row) - top));
  };
}

// It goes to what held the button, and never to a neighbour, which a second press would hit.
function keepFocus() {
  const focused = document.activeElement;
  const holders = [...document.querySelectorAll("[tabindex]")].filter((element) => element.contains(focused));
  const isShown = (element) => element.getClientRects().length > 0;
  return () => {
    if (isShown(focused)) return;
    (holders.findLast(isShown) ?? document.querySelector("main")).focus({ preventScroll: true });
  };
}

function noteMoves() {
  const places = [...document.querySelectorAll(`${ROW} button`)].map((button) => ({
    button, row: button.closest(ROW), box: button.getBoundingClientRect(), hadMouse: button.matches(":hover"),
  }));
  return () => {
    const at = performance.now();
    const left = places.filter(({ button, box }) => Math.abs(topOf(button) - box.top) > 1);
    vacated = [...vacated.filter((place) => at - place.at < REACTION_TIME), ...left.map((place) => ({ ...place, at }))];
  };
}

export function steadily(change) {
  const afterwards = [keepUnderMouse(), keepFocus(), noteMoves()];
  change();
  for (const step of afterwards) step();
}

// Nothing tells where a finger is about to land, and the page can't always scroll to follow a mouse.
export function wasMeantForAnother({ target, clientX: x, clientY: y, detail: clicks }) {
  const recent = vacated.filter(({ at, hadMouse }) => performance.now() - at < REACTION_TIME && (hadMouse || input !== "mouse"));
  const hit = recent.filter(({ box }) => box.left <= x && x <= box.right && box.top <= y && y <= box.bottom);
  return clicks > 0 && hit.some(({ row }) => !row.contains(target));
}
