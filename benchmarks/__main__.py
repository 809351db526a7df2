"""Every workload, with the contenders taking turns in one run. Leave the machine idle meanwhile."""

import argparse
from pathlib import Path

from benchmarks import overhead, report, swapping

WORKLOADS = {
    workload.__name__: workload
    for workload in (
        swapping.architect_and_editor,
        swapping.uncached_swap,
        swapping.cold_swap,
        swapping.two_agents,
        overhead.cached_first_token,
        overhead.many_streams,
        overhead.scaling,
        overhead.footprint,
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--out", type=Path, default=Path(".local/bench"))
args = parser.parse_args()

results: list[report.Result] = []
for name in args.only:
    print(f"Running {name}", flush=True)
    results += WORKLOADS[name](args.repeats)
    report.write(results, args.out)
print(f"\n{report.table(results)}\nJSON, this table and a chart are in {args.out}")
