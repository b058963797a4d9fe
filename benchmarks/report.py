"""Measured ratios as a Markdown table and an SVG chart."""

import math
from dataclasses import dataclass
from html import escape
from statistics import median

from benchmarks.plan import Comparison


@dataclass(frozen=True)
class Row:
    comparison: Comparison
    ours: list[float]
    rival: list[float]

    @property
    def is_ratio(self) -> bool:
        return self.comparison.unit == "x"

    @property
    def values(self) -> list[float]:
        """One for each round, from the two turns in it."""
        pairs, scale = zip(self.ours, self.rival, strict=True), self.comparison.scale
        return [rival / ours if self.is_ratio else (ours - rival) * scale for ours, rival in pairs]

    def cells(self) -> list[str]:
        comparison, values = self.comparison, self.values
        target, middle = comparison.target, median(values)
        if self.is_ratio:
            result = f"**{middle:.2f}** ({min(values):.2f} to {max(values):.2f})"
            wanted = "" if target is None else f"≥ {target:.2g}"
            missed = target is not None and middle < target
        else:
            result = (
                f"**{middle:+.0f} {comparison.unit}** ({min(values):+.0f} to {max(values):+.0f})"
            )
            wanted = f"≤ {target}"
            missed = target is not None and middle > target
        amounts = [self._amount(median(each)) for each in (self.ours, self.rival)]
        return [comparison.title, comparison.rival, *amounts, result, wanted + ", missed" * missed]

    def _amount(self, value: float) -> str:
        if self.comparison.figure == "megabytes":
            return f"{value:.0f} MB"
        scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-4 else (1e6, "µs")
        return f"{value * scale:.3g} {unit}"


def table(rows: list[Row]) -> str:
    head = ["Work", "Against", "Ours", "Theirs", "Speed ratio (range)", "Target"]
    lines = [head, ["---"] * len(head), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[Row]) -> str:
    """Bars from 1 on a logarithmic axis, for the comparisons with other programs."""
    rivals = ("C floor", "llama-cpp-python", "llama-server")
    rows = [
        row
        for row in rows
        if row.is_ratio and row.comparison.target and row.comparison.rival.startswith(rivals)
    ]
    origin, per_doubling, line = 480, 56, 22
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
