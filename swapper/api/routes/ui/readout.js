// A chart's figures, for those without a mouse: tap a mark, or step through them with two buttons.
// A mark has a `data-key`, its place in time in `data-at`, and its figures in its title.

function distance(mark, x, y) {
  const { left, right, top, bottom } = mark.getBoundingClientRect();
  return Math.hypot(Math.max(left - x, x - right, 0), Math.max(top - y, y - bottom, 0));
}

// Returns a function to call whenever the chart has been drawn.
export function setUpReadout(chart, readout) {
  const [earlier, later] = readout.querySelectorAll("button");
  const line = readout.querySelector("p");
  const hint = line.textContent;
  let chosen = null;

  const marks = () => [...chart.querySelectorAll("[data-at]")];
  const isChosen = (mark) => mark.dataset.key === chosen;

  function refresh() {
    const all = marks();
    for (const mark of all) mark.classList.toggle("chosen", isChosen(mark));
    const text = all.find(isChosen)?.title ?? hint;
    if (line.textContent !== text) line.textContent = text;
  }

  function choose(mark) {
    chosen = mark?.dataset.key ?? chosen;
    refresh();
  }

  function step(by) {
    const inOrder = marks().sort((a, b) => a.dataset.at - b.dataset.at);
    const at = inOrder.findIndex(isChosen);
    choose(at < 0 ? inOrder.at(-1) : inOrder[at + by]);
  }

  earlier.addEventListener("click", () => step(-1));
  later.addEventListener("click", () => step(1));
  readout.addEventListener("keydown", ({ key }) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (by) step(by);
  });
  // Marks are thinner than a finger.
  chart.addEventListener("click", ({ clientX: x, clientY: y }) => choose(marks().sort((a, b) => distance(a, x, y) - distance(b, x, y))[0]));
  return refresh;
}
