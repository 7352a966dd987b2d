"""Draws the report's plots as SVG."""

import io
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from tq_eval.cache_names import EXACT, FP8, cache_label
from tq_eval.results import summary
from tq_eval.results.file import ResultFile

_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "tq",
    # Keep labels as SVG text, and do not parse dollar signs in a model's name as a formula.
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.parse_math": False,
}
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]
_MARKERS = "os^Dv<>"
_SMALLEST_KL = 1e-7


class Plot(NamedTuple):
    name: str
    description: str
    svg: str


def plots_of(results: ResultFile) -> list[Plot]:
    with matplotlib.rc_context(_STYLE):
        return [*_needles(results), *_speed(results)]


def fidelity_plot(files: list[ResultFile]) -> Plot | None:
    """Plots KL against bits, with a panel for each task and length and a colour for each file."""
    series = []
    for file in files:
        if rows := [row for row in summary.fidelity(file) if row.cache != EXACT]:
            series.append((file, rows))
    panels = list(dict.fromkeys((row.task, row.length) for _, rows in series for row in rows))
    if not panels:
        return None
    with matplotlib.rc_context(_STYLE):
        figure, all_axes = _panels(len(panels), columns=2, size=(4.6, 3.6), sharey=True)
        legend = {}
        for axes, (task, length) in zip(all_axes, panels, strict=True):
            bits_by_cache: dict[str, list[float]] = {}
            for index, (file, rows) in enumerate(series):
                points = [row for row in rows if (row.task, row.length) == (task, length)]
                legend[index] = _draw_fidelity(axes, points, index)
                for row in points:
                    name = cache_label(row.cache, file.header.engine)
                    bits_by_cache.setdefault(name, []).append(row.bits)
            top = axes.secondary_xaxis("top")
            top.set_xticks([np.mean(bits) for bits in bits_by_cache.values()], list(bits_by_cache))
            top.spines["top"].set_visible(False)
            axes.set(title=f"{task}, {length:,} tokens", xlabel="bits per element, all counted")
            axes.margins(x=0.12)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_locator(NullLocator())
            axes.grid(axis="y", alpha=0.25)
        means = [max(row.kl.mean, _SMALLEST_KL) for _, rows in series for row in rows]
        all_axes[0].set_ylim(min(means) / 2.5, max(means) * 2.5)
        figure.supylabel("KL from the exact cache (lower is better)", fontsize=9)
        titles = [_short_name(file) for file, _ in series]
        figure.legend(legend.values(), titles, loc="outside lower center", ncols=3)
        description = "KL against bits, with 95% intervals. Each dashed line is FP8's level."
        return _finish(figure, "fidelity", description)


def _short_name(file: ResultFile) -> str:
    name = Path(file.header.model).name[:40]
    return name if file.header.engine == "transformers" else f"{name} (vLLM)"


def _colour_and_marker(index: int) -> tuple[str, str]:
    return _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]


def _draw_fidelity(axes: Any, rows: list[summary.FidelitySummary], index: int) -> Any:
    """Draws one file's points, and returns the line through its presets for the legend."""
    colour, marker = _colour_and_marker(index)
    axes.set_yscale("log")
    rows = sorted(rows, key=lambda row: row.bits)
    for row in rows:
        axes.vlines(row.bits, row.kl.low, row.kl.high, color=colour, alpha=0.4)
        axes.plot(row.bits, max(row.kl.mean, _SMALLEST_KL), marker, color=colour)
        if row.cache == FP8:
            axes.axhline(row.kl.mean, color=colour, linestyle="--", linewidth=0.8)
    presets = [row for row in rows if row.cache.startswith("tq")]
    bits, kl = [row.bits for row in presets], [row.kl.mean for row in presets]
    return axes.plot(bits, kl, marker=marker, color=colour)[0]


def _needles(results: ResultFile) -> Iterator[Plot]:
    if not (grids := summary.needle_grid(results)):
        return
    lengths = sorted({length for grid in grids.values() for length, _ in grid})
    depths = sorted({depth for grid in grids.values() for _, depth in grid})
    size = max(1.9, 0.5 + 0.36 * len(lengths)), max(2.4, 1 + 0.22 * len(depths))
    figure, all_axes = _panels(len(grids), max(1, int(10 // size[0])), size, sharey=True)
    for axes, (cache, grid) in zip(all_axes, grids.items(), strict=True):
        shares = np.array(
            [[100 * grid.get((n, depth), np.nan) for n in lengths] for depth in depths]
        )
        axes.pcolormesh(shares, vmin=-20, vmax=120, cmap="RdYlBu", edgecolors="white")
        for (row, column), share in np.ndenumerate(shares):
            if not np.isnan(share):
                axes.text(column + 0.5, row + 0.5, f"{share:.0f}", ha="center", va="center", size=8)
        axes.set_xticks(np.arange(len(lengths)) + 0.5, map(_length_label, lengths))
        axes.set_yticks(np.arange(len(depths)) + 0.5, [f"{depth:.0%}" for depth in depths])
        axes.set(
            title=cache_label(cache, results.header.engine), xlabel="tokens", ylim=(len(depths), 0)
        )
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    all_axes[0].set_ylabel("depth")
    yield _finish(figure, "needles", "Needles found, in percent, by length and depth.")


def _speed(results: ResultFile) -> Iterator[Plot]:
    if not (cases := [case for case in summary.serving(results) if case.status == "ok"]):
        return
    measures = {
        "output tokens/s": "output_tokens_per_second",
        "ms to the first token": "first_token_ms",
        "ms per token": "per_token_ms",
    }
    figure, all_axes = _panels(len(measures), columns=3, size=(3.1, 3))
    caches = list(dict.fromkeys(case.cache for case in cases))
    contexts = list(dict.fromkeys(case.context for case in cases))
    for axes, (title, field) in zip(all_axes, measures.items(), strict=True):
        for index, cache in enumerate(caches):
            colour, marker = _colour_and_marker(index)
            points = {case.context: getattr(case, field) for case in cases if case.cache == cache}
            axes.plot(list(points), list(points.values()), marker=marker, color=colour)
        axes.set(title=title, xlabel="tokens in a prompt", xscale="log")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.set_xticks(contexts, map(_length_label, contexts))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(axis="y", alpha=0.25)
    figure.legend(all_axes[0].lines, caches, loc="outside lower center", ncols=5)
    yield _finish(figure, "speed", "Speed against context. Failed cases are in the tables only.")


def _length_label(count: int) -> str:
    return f"{count}" if count % 1024 else f"{count // 1024}k"


def _panels(
    count: int, columns: int, size: tuple[float, float], sharey: bool = False
) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows))
    grid = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey).flat)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def _finish(figure: Figure, name: str, description: str) -> Plot:
    with io.StringIO() as svg, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date"]))
        return Plot(name, description, svg.getvalue())
