// The table of finished requests.

import { difference } from "./difference.js";
import { empty, h, stack } from "./dom.js";
import { clock, count, duration, joined } from "./format.js";
import { CACHE_USES, STAGES, failure, hasFailed, helpAhead, whereTimeWent } from "./stages.js";

const LISTED = 100;
const FIGURES = ["Reused", "Evaluated", "Tokens/s"];
// Each is given the latest first.
const VIEWS = {
  latest: (calls) => calls,
  slowest: (calls) => calls.sort((a, b) => b.seconds.total - a.seconds.total),
  missed: (calls) => calls.filter((call) => call.reason),
  changed: (calls) => calls.filter((call) => call.difference),
  failed: (calls) => calls.filter(hasFailed),
};

export function requests(all, view) {
  if (!all.length) return empty("No request has finished yet.");
  const calls = VIEWS[view]([...all].reverse()).slice(0, LISTED);
  if (!calls.length) return empty("There is none among the recent requests.");
  const head = h("tr", {}, h("th", {}, "Time"), h("th", {}, "Model"), h("th.number", {}, "Took"), h("th", {}, "Where the time went"),
    FIGURES.map((label) => h("th.number", {}, label)), h("th", {}, "Cache"));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, calls.map(row)));
}

function row(call) {
  const { seconds } = call;
  const numbers = [call.tokens_reused, call.tokens_evaluated, call.tokens_per_second && Math.round(call.tokens_per_second)];
  return h("tr", { "data-key": call.id },
    h("td.quiet", {}, clock(call.started)),
    h("td.who", { title: call.route }, call.model, call.key && h("span.quiet", {}, ` for ${call.key}`)),
    h("td.number.took", {}, duration(seconds.total)),
    h("td.stages", {}, stack(STAGES.map((stage) => [stage, seconds[stage]])), whereTimeWent(call)),
    numbers.map((number, at) => h("td.number", { "data-label": FIGURES[at] }, count(number))),
    h("td.outcome", {}, outcome(call)));
}

function outcome(call) {
  if (call.error) return h(hasFailed(call) ? "span.bad" : "span.quiet", {}, failure(call));
  const more = joined(call.reason, helpAhead(call));
  return [
    CACHE_USES[call.cache] ?? (call.node ? `Sent to ${call.node}` : "–"),
    more && h("span.quiet", {}, ` · ${more}`),
    call.difference && difference(call.difference),
  ];
}
