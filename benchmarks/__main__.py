"""Every workload, with the contenders taking turns in one run. Leave the machine idle meanwhile."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks import (
    agents,
    ahead,
    contenders,
    full_size,
    growth,
    history,
    overhead,
    report,
    sharing,
    swapping,
)

WORKLOADS = {
    workload.__name__: workload
    for workload in (
        swapping.architect_and_editor,
        swapping.hybrid_models,
        ahead.after_a_tool_loop,
        ahead.architect_after_reading,
        ahead.no_habit,
        ahead.no_reading,
        full_size.full_size_swap,
        swapping.uncached_swap,
        swapping.cold_swap,
        agents.two_agents,
        agents.two_agents_compared,
        sharing.chat_beside_a_batch,
        overhead.cached_first_token,
        overhead.many_streams,
        overhead.scaling,
        growth.growth,
        history.long_history,
        overhead.footprint,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = f"workloads, of: {', '.join(WORKLOADS)}"
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, metavar="NAME", help=names)
    parser.add_argument(
        "--repeats", type=int, default=3, help="multiplies the samples; default: %(default)s"
    )
    own_folder = time.strftime(".local/bench/%Y-%m-%d-%H%M%S")
    parser.add_argument("--out", type=Path, default=own_folder, help="default: .local/bench/TIME")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder, and {args.out} can't be made: {error.strerror}")

    print(setting := contenders.describe_setting(args.repeats))
    results: list[report.Result] = []
    try:
        for name in args.only or WORKLOADS:
            print(f"Running {name} ...", end=" ", flush=True)
            began = time.monotonic()
            results += WORKLOADS[name](args.repeats)
            report.write(setting, results, args.out)
            print(f"took {time.monotonic() - began:.0f} s")
    except KeyboardInterrupt:
        sys.exit("\nInterrupted." + f" Finished workloads are in {args.out}" * bool(results))
    print(f"\n{report.table(results)}\nJSON, this table and a chart are in {args.out}")


if __name__ == "__main__":
    main()
