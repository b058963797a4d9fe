"""Measured figures as a Markdown table and an SVG chart."""

import math
import operator
from dataclasses import dataclass
from html import escape
from statistics import median

from benchmarks.plan import Comparison

_HIGHER_IS_BETTER = {"tokens_per_second": "{:.1f} tokens/s", "reused": "{:.0%}"}
"""With their formats. Every other figure is a time, or bytes."""


@dataclass(frozen=True)
class Row:
    comparison: Comparison
    ours: list[float]
    rival: list[float]

    @property
    def values(self) -> list[float]:
        """For each round that both have run, how many times better ours is; or its own figure."""
        if self.comparison.rival is None:
            return self.ours
        pairs = zip(self.ours, self.rival, strict=False)
        if self.comparison.figure in _HIGHER_IS_BETTER:
            return [ours / rival for ours, rival in pairs]
        return [rival / ours for ours, rival in pairs]

    def cells(self) -> list[str]:
        comparison, values = self.comparison, self.values
        show = "{:.2f}".format if comparison.rival else self._amount
        result = f"**{show(median(values))}**" if values else "not measured"
        if len(values) > 1:
            result += f" ({show(min(values))} to {show(max(values))})"
        wanted = ""
        if comparison.target is not None:
            floor = comparison.rival or comparison.figure in _HIGHER_IS_BETTER
            sign, misses = ("≥", operator.lt) if floor else ("≤", operator.gt)
            missed = bool(values) and misses(median(values), comparison.target)
            wanted = f"{sign} {show(comparison.target)}" + ", missed" * missed
        amounts = [self._amount(median(each)) if each else "" for each in (self.ours, self.rival)]
        return [comparison.title, comparison.rival or "", *amounts, result, wanted]

    def _amount(self, value: float) -> str:
        if form := _HIGHER_IS_BETTER.get(self.comparison.figure):
            return form.format(value)
        if self.comparison.figure == "bytes":
            return f"{value / 1e6:.0f} MB"
        scale, unit = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 1e-4 else (1e6, "µs")
        return f"{value * scale:.3g} {unit}"


def table(rows: list[Row]) -> str:
    head = ["Work", "Against", "Ours", "Theirs", "Result", "Target"]
    lines = [head, ["---"] * len(head), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[Row]) -> str:
    """Bars from 1 on a logarithmic axis, for the comparisons with other programs."""
    rivals = ("plain C", "llama-cpp-python", "llama-server")
    rows = [row for row in rows if row.values and row.comparison.rival in rivals]
    origin, per_doubling, line = 560, 72, 22
    height = line * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 {height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{origin}" y="16" text-anchor="middle">times as fast as the rival</text>',
    ]
    for index, row in enumerate(rows):
        top, ratio = line * (index + 1) + 6, median(row.values)
        end = origin + per_doubling * math.log2(ratio)
        label = escape(f"{row.comparison.title}, against {row.comparison.rival}")
        parts += [
            f'<text x="8" y="{top + 12}">{label}</text>',
            f'<rect x="{min(origin, end):.1f}" y="{top}" width="{abs(end - origin):.1f}" '
            f'height="16" fill="{"#2b7bba" if ratio >= 1 else "#c8553d"}"/>',
            f'<text x="{max(origin, end) + 6:.1f}" y="{top + 12}">{ratio:.2f}</text>',
        ]
    parts.append(f'<path d="M{origin} {line}V{height - 8}" stroke="black"/></svg>\n')
    return "\n".join(parts)
