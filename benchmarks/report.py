"""Measured figures as a Markdown table and an SVG chart."""

import math
from dataclasses import dataclass
from html import escape
from statistics import median

from benchmarks.trial import Comparison

_HIGHER_IS_BETTER = {
    "tokens_per_second": (1, "tokens/s"),
    "flops": (1e9, "GFLOP/s"),
    "bytes_per_second": (1e9, "GB/s"),
}
"""These figures, each with its unit. All others are seconds or bytes, where lower is better."""


@dataclass(frozen=True)
class Row:
    comparison: Comparison
    ours: list[float]
    """Our figure in each round. `rival` has the rival's."""
    rival: list[float]

    @property
    def values(self) -> list[float]:
        """How many times better we are in each round, or our own figures if there is no rival."""
        if self.comparison.rival is None:
            return self.ours
        pairs = zip(self.ours, self.rival, strict=False)
        if self.comparison.figure in _HIGHER_IS_BETTER:
            return [ours / rival for ours, rival in pairs]
        return [rival / ours for ours, rival in pairs]

    def cells(self) -> list[str]:
        comparison, values = self.comparison, self.values
        show = self._value
        result = f"**{show(median(values))}**" if values else "not measured"
        if len(values) > 1:
            result += f" ({show(min(values))} to {show(max(values))})"
        amounts = [self._amount(median(each)) if each else "" for each in (self.ours, self.rival)]
        return [comparison.title, comparison.rival or "", *amounts, result]

    def missed_target(self) -> str | None:
        """A line for whoever runs the benchmarks, if the result is worse than its target."""
        comparison, target = self.comparison, self.comparison.target
        if target is None or not self.values:
            return None
        result = median(self.values)
        higher_is_better = comparison.rival or comparison.figure in _HIGHER_IS_BETTER
        if result >= target if higher_is_better else result <= target:
            return None
        title = comparison.title + (f", against {comparison.rival}" if comparison.rival else "")
        return f"{title}: {self._value(result)} misses the target of {self._value(target)}"

    def _value(self, value: float) -> str:
        return f"{value:.2f}" if self.comparison.rival else self._amount(value)

    def _amount(self, value: float) -> str:
        if self.comparison.figure in _HIGHER_IS_BETTER:
            size, unit = _HIGHER_IS_BETTER[self.comparison.figure]
            return f"{value / size:.1f} {unit}"
        if self.comparison.figure == "bytes":
            return f"{value / 1e6:.0f} MB"
        scale, unit = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 1e-4 else (1e6, "µs")
        return f"{value * scale:.3g} {unit}"


def table(rows: list[Row]) -> str:
    head = ["Work", "Against", "Ours", "Theirs", "Result"]
    lines = [head, ["---"] * len(head), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[Row]) -> str:
    """A bar for each comparison with another program, drawn from 1 on a logarithmic axis."""
    rivals = ("plain C", "llama-cpp-python", "llama-server")
    rows = [row for row in rows if row.values and (row.comparison.rival or "").startswith(rivals)]
    origin, per_doubling, line, longest = 560, 72, 22, 10
    height = line * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 {height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{origin}" y="16" text-anchor="middle">'
        f"times as fast as the rival (bars end at {longest})</text>",
    ]
    for index, row in enumerate(rows):
        top, ratio = line * (index + 1) + 6, median(row.values)
        end = origin + per_doubling * math.log2(min(ratio, longest))
        label = escape(f"{row.comparison.title}, against {row.comparison.rival}")
        parts += [
            f'<text x="8" y="{top + 12}">{label}</text>',
            f'<rect x="{min(origin, end):.1f}" y="{top}" width="{abs(end - origin):.1f}" '
            f'height="16" fill="{"#2b7bba" if ratio >= 1 else "#c8553d"}"/>',
            f'<text x="{max(origin, end) + 6:.1f}" y="{top + 12}">{ratio:.2f}</text>',
        ]
    parts.append(f'<path d="M{origin} {line}V{height - 8}" stroke="black"/></svg>\n')
    return "\n".join(parts)
