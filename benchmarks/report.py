"""Samples in; JSON, a table and a chart out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import median, quantiles

import msgspec

SLOWEST_FLOOR = 1.15  # times swapper; the rest is for noise


@dataclass(frozen=True)
class Target:
    """The median of `ours`, over that of `reference` if there is one, is to be at most `most`."""

    ours: str
    reference: str | None
    most: float


@dataclass(frozen=True)
class Result:
    title: str
    unit: str
    samples: dict[str, list[float]]
    targets: Sequence[Target] = ()
    headline: bool = False  # the chart shows these, or everything in a run that has none
    beside: Sequence[str] = ()  # others to which swapper's ratio is shown, with no target

    def ratio(self, target: Target) -> float:
        scale = median(self.samples[target.reference]) if target.reference else 1
        return median(self.samples[target.ours]) / scale

    @property
    def heading(self) -> str:
        return f"{self.title}, {self.unit}" if self.unit else self.title


def near_floor(floor: str, most: float) -> list[Target]:
    """swapper's target, and one for the floor, which is none if swapper clearly beats it."""
    return [Target("swapper", floor, most), Target(floor, "swapper", SLOWEST_FLOOR)]


def unequal_work(title: str, ours: Sequence[object], floors: Sequence[object]) -> Result:
    """The check of a floor: request by request, it must have done what swapper did."""
    unequal = [pair for pair in zip(ours, floors, strict=True) if pair[0] != pair[1]]
    for pair in unequal:
        print("{}: swapper did {}, and its floor {}.".format(title, *pair))
    heading = f"{title}: requests for which swapper and its floor did different work"
    return Result(heading, "", {"swapper": [len(unequal)]}, [Target("swapper", None, 0)])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _summary(samples: list[float]) -> str:
    """The median, with the quartiles where there are enough samples, else the range."""
    low, *_, high = (
        quantiles(samples, method="inclusive") if len(samples) > 4 else (min(samples), max(samples))
    )
    spread = f" ({_number(low)} to {_number(high)})" * (_number(low) != _number(high))
    return _number(median(samples)) + spread


def _ratio(result: Result, target: Target) -> str:
    """With a third decimal where two would not show on which side of the target it is."""
    ratio = result.ratio(target)
    decimals = 3 if round(ratio, 2) == round(target.most, 2) else 2
    return f"{target.ours} / {target.reference}: {ratio:.{decimals}f}"


def table(results: Sequence[Result]) -> str:
    lines = ["| workload | median (spread) | ratio | target |", "| --- | --- | --- | --- |"]
    for result in results:
        figures = "<br>".join(f"{name}: {_summary(s)}" for name, s in result.samples.items() if s)
        compared = [*result.targets, *(Target("swapper", name, math.inf) for name in result.beside)]
        ratios = "<br>".join(_ratio(result, t) for t in compared if t.reference)
        verdicts = "<br>".join(
            f"≤ {t.most:.3g}, {'met' if result.ratio(t) <= t.most else '**missed**'}"
            for t in result.targets
        )
        lines.append(f"| {result.heading} | {figures} | {ratios} | {verdicts} |")
    return "\n".join(lines) + "\n"


def chart(results: Sequence[Result]) -> str:
    shapes, y = [], 10
    for result in [result for result in results if result.headline] or results:
        medians = {name: median(samples) for name, samples in result.samples.items() if samples}
        y, title = y + 22, escape(result.heading)
        shapes.append(f'<text x="16" y="{y}" font-weight="600">{title}</text>')
        for name, value in medians.items():
            y += 24
            width, colour = (
                400 * value / (max(medians.values()) or 1),
                "#2563c9" if name.startswith("swapper") else "#a9b2c0",
            )
            shapes += [
                f'<text x="226" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="236" y="{y - 13}" width="{width:.0f}" height="17" fill="{colour}"/>',
                f'<text x="{244 + width:.0f}" y="{y}">{_number(value)}</text>',
            ]
        y += 14
    size = f'width="720" height="{y + 6}"'
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#1b2029"'
    ground = f'<rect {size} rx="8" fill="#fff"/>'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', ground, *shapes, "</svg>\n"]
    )


def write(setting: str, results: Sequence[Result], folder: Path) -> None:
    (folder / "results.json").write_bytes(
        msgspec.json.encode({"setting": setting, "results": results})
    )
    (folder / "results.md").write_text(f"{setting}\n\n{table(results)}", encoding="utf-8")
    (folder / "chart.svg").write_text(chart(results), encoding="utf-8")
