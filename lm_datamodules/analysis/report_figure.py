"""Draws the report's figure. Importing this module imports matplotlib, but never pyplot."""

import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import Affine2D, BboxTransformTo, ScaledTranslation, blended_transform_factory
from numpy.typing import NDArray

from lm_datamodules.analysis.report_mix import (
    MARKS,
    distinct_mixes,
    draw_decisions,
    draw_mix,
    largest_corpora,
)
from lm_datamodules.analysis.report_runs import Comparison, Group, RecordedRun, schedules, unique
from lm_datamodules.analysis.report_tables import Cell, final_rows, token_unit
from lm_datamodules.ragged import Floats
from lm_datamodules.terminal import one_line

# Okabe and Ito's colour-blind safe palette, without its yellow. Markers tell labels apart in greyscale.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
_MARKERS = "os^Dv"
_DASHES = ("-", "--", ":", "-.")
_PANEL_WIDTH, _PANEL_HEIGHT, _RIBBON_HEIGHT = 3.2, 2.65, 0.17  # inches
_SMALL = 8  # points
_MOST_PIXELS = 20_000  # The height of a PNG with hundreds of panels.
_STYLE = {
    "axes.edgecolor": "#555555",
    "axes.formatter.useoffset": False,
    "axes.linewidth": 0.7,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.parse_math": False,
    "xtick.labelsize": _SMALL,
    "ytick.labelsize": _SMALL,
}


class Images(NamedTuple):
    png: bytes
    svg: bytes


class Curve(NamedTuple):
    tokens: Floats
    values: Floats


def render(comparison: Comparison) -> Images:
    # The caller's own settings (LaTeX, a dark theme) stay out, and are back afterwards.
    with matplotlib.style.context(["default", _STYLE]):
        figure = draw(comparison)
        png, svg = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=min(220, _MOST_PIXELS // figure.get_figheight()))
        figure.set_layout_engine("none")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Images(png.getvalue(), svg.getvalue())


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def draw(comparison: Comparison) -> Figure:
    """A panel per validation set, from a new row one per forgotten set, then the mixes and final means."""
    sets, forgettable = comparison.sets, comparison.forgettable_sets
    if not sets:
        figure = Figure(figsize=(2 * _PANEL_WIDTH, 1))
        figure.text(0.5, 0.5, "No validation yet", ha="center", va="center")
        return figure

    # More labels than six crowd the panel of final means.
    overall = _overall(comparison) if 1 < len(comparison.groups) <= 6 and len(sets) > 1 else []
    columns = len(sets) if len(sets) <= 4 else 3 if len(sets) in (5, 6, 9) else 4
    second = columns * math.ceil(len(sets) / columns) if forgettable else len(sets)
    panels = [(slot, name, "bpb") for slot, name in enumerate(sets)]
    panels += [(slot, name, "forgetting") for slot, name in enumerate(forgettable, second)]
    mixes = distinct_mixes(comparison)
    slots = second + len(forgettable) + len(mixes) + bool(overall)
    rows = math.ceil(slots / columns)

    width = max(columns, 2) * _PANEL_WIDTH
    timeline = _Timeline(comparison, panel_width=width / columns - 0.75)
    height = rows * _PANEL_HEIGHT + len(timeline.ribbons) * _RIBBON_HEIGHT + 0.45
    figure = Figure(figsize=(width, height), layout="constrained")
    grid = figure.add_gridspec(rows, columns, wspace=0.06, hspace=0.05)
    for slot, name, metric in panels:
        axes = figure.add_subplot(grid[divmod(slot, columns)])
        raised = timeline.draw(axes, own_stage=name, top_row=slot < columns)
        _draw_scores(axes, comparison, name, metric)
        title = f"{_fit(name, 24)}: " + ("validation" if metric == "bpb" else "forgetting")
        axes.set_title(title, y=1, pad=5 + 72 * raised)
        axes.set_ylabel("Bits per byte" if metric == "bpb" else "Forgetting (nats / token)")
    corpora = largest_corpora([run for _, run in mixes])
    for slot, (group, run) in enumerate(mixes, second + len(forgettable)):
        axes = figure.add_subplot(grid[divmod(slot, columns)])
        raised = timeline.draw(axes, own_stage="", top_row=slot < columns)
        draw_mix(axes, run, corpora, [_fit(name, 14) for name in corpora])
        axes.set_title("Mix" + f": {_fit(group.label, 28)}" * (len(mixes) > 1), y=1, pad=5 + 72 * raised)
    if overall:
        _draw_overall(figure.add_subplot(grid[divmod(slots - 1, columns)]), comparison, overall)
    _draw_legend(figure, comparison)
    if footer := "\n".join(filter(None, [timeline.key(width), _seeds_key(comparison)])):
        figure.supxlabel(footer, fontsize=_SMALL, color="#555555")
    return figure


def curve(run: RecordedRun, name: str, metric: str) -> Curve:
    points = {
        each.tokens: each.sets[name][metric]
        for each in run.history.validations
        if metric in each.sets.get(name, {})
    }
    return Curve(np.array(list(points), np.float64), np.array(list(points.values()), np.float64))


def on_common_grid(curves: Sequence[Curve]) -> tuple[Floats, Floats]:
    """Every curve at every token count that one was scored at: NaN outside its span, or if not finite."""
    tokens = np.unique(np.concatenate([each.tokens for each in curves]))
    values = np.full((len(curves), len(tokens)), np.nan)
    for row, (x, y) in zip(values, curves, strict=True):
        if len(x):
            inside = (x[0] <= tokens) & (tokens <= x[-1])
            row[inside] = np.interp(tokens[inside], x, np.where(np.isfinite(y), y, np.nan))
    return tokens, values


def _look(index: int) -> dict[str, Any]:
    return {
        "color": colour(index),
        "linestyle": _DASHES[index // len(COLOURS) % len(_DASHES)],
        "linewidth": 1.5,
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 5,
        "markeredgecolor": "white",
        "markeredgewidth": 0.5,
    }


def _draw_scores(axes: Axes, comparison: Comparison, name: str, metric: str) -> None:
    for index, group in enumerate(comparison.groups):
        _draw_group(axes, group, name, metric, _look(index))
    steered = [(index, group.decisions) for index, group in enumerate(comparison.groups) if group.decisions]
    for level, (index, decisions) in enumerate(steered):
        draw_decisions(axes, decisions, colour(index), level % 6)
    if metric == "forgetting":
        axes.axhline(0, color="#555555", linewidth=0.6, zorder=1)
    elif limits := _settled_limits(comparison.runs, name):
        axes.set_ylim(limits)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="black", alpha=0.08, linewidth=0.6)


def _draw_group(axes: Axes, group: Group, name: str, metric: str, look: dict[str, Any]) -> None:
    curves = [curve(run, name, metric) for run in group.runs]
    tokens, values = on_common_grid(curves)
    if not len(tokens):
        return
    mean = values.mean(axis=0)
    ends = [end.tokens for end in max(group.runs, key=lambda run: run.history.tokens).history.stage_ends()]
    marked = np.isin(tokens, ends) | _isolated(mean)
    axes.plot(tokens, mean, markevery=marked.tolist(), **look)
    if len(curves) > 1:
        low, high = values.min(axis=0), values.max(axis=0)
        axes.fill_between(tokens, low, high, color=look["color"], alpha=0.22, linewidth=0)
        # A mean over fewer seeds would jump, so where one has stopped the others go on singly.
        alone = np.convolve(np.isnan(mean), [1, 1, 1])[1:-1] > 0
        for seed in np.where(alone, values, np.nan) if alone.any() else []:
            dots = (_isolated(seed) & np.isnan(mean)).tolist()
            axes.plot(tokens, seed, ".-", color=look["color"], linewidth=0.7, markersize=3, markevery=dots)
    diverged = np.concatenate([x[~np.isfinite(y)] for x, y in curves])
    if len(diverged):
        along_top = axes.get_xaxis_transform()
        axes.plot(diverged, np.full(len(diverged), 0.96), "x", color=look["color"], ms=4, transform=along_top)


def _isolated(values: Floats) -> NDArray[np.bool_]:
    """The points that no line reaches."""
    drawn = np.pad(np.isfinite(values), 1)
    return np.asarray(drawn[1:-1] & ~drawn[:-2] & ~drawn[2:])


def _settled_limits(runs: list[RecordedRun], name: str) -> tuple[float, float] | None:
    """An axis that leaves out the fall from random weights, which would flatten everything after it."""
    every: list[float] = []
    settled: list[float] = []
    for run in runs:
        tokens, values = curve(run, name, "bpb")
        start = run.bands[0].end * (0.35 if len(run.bands) > 1 else 0.1) if run.bands else 0
        every += values[np.isfinite(values)].tolist()
        settled += values[np.isfinite(values) & (tokens >= start)].tolist()
    if len(settled) < 3 or not (span := max(settled) - min(every)):
        return None
    return min(every) - 0.07 * span, min(max(every) + 0.07 * span, max(settled) + 0.25 * span)


class _Timeline:
    """The token axis and its stages: bands if all runs agree on them, else a ribbon for each label."""

    def __init__(self, comparison: Comparison, panel_width: float) -> None:
        distinct = schedules(comparison.runs)
        self.shared = len(distinct) == 1
        self.ribbons = [(distinct[0].bands, "#777777")]
        if not self.shared:
            groups = enumerate(comparison.groups)
            self.ribbons = [(run.bands, colour(i)) for i, group in groups for run in schedules(group.runs)]
        trained = [run.history.tokens for run in comparison.runs]
        self.end = max(1, *trained, *(validation.tokens for validation in comparison.validations))
        self.inches_per_token = panel_width / self.end
        every = [band for bands, _ in self.ribbons for band in bands]
        self.stages = unique(band.stage for band in every)
        self.keyed = not all(self._fits(band.stage, band.end - band.start) for band in every)

    def draw(self, axes: Axes, own_stage: str, top_row: bool) -> float:
        """Returns the height of what was put above the axes, in inches."""
        size, unit = token_unit(self.end)
        axes.set_xlim(0, 1.02 * self.end)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x / size:g}{unit}" if x else "0"))
        axes.set_xlabel("Training tokens")
        if self.shared:
            for band in self.ribbons[0][0]:
                axes.axvline(band.end, color="#BBBBBB", linewidth=0.6, zorder=0.5)
                if band.stage == own_stage:
                    axes.axvspan(band.start, band.end, color="#F0F0F0", linewidth=0, zorder=0)
        elif not top_row:
            return 0
        inches = Affine2D().scale(1, _RIBBON_HEIGHT) + axes.figure.dpi_scale_trans
        top = ScaledTranslation(0, 1, BboxTransformTo(axes.bbox))
        above = blended_transform_factory(axes.transData, inches + top)
        for level, (bands, tint) in enumerate(reversed(self.ribbons)):
            for stage, start, end in bands:
                box = Rectangle((start, level), end - start, 1, transform=above, clip_on=False)
                box.set(facecolor=(tint, 0.38 if stage == own_stage else 0.16), edgecolor="white")
                axes.add_artist(box)
                text = (
                    one_line(stage) if self._fits(stage, end - start) else str(self.stages.index(stage) + 1)
                )
                if self._fits(text, end - start):
                    middle = (start + end) / 2, level + 0.45
                    axes.text(*middle, text, transform=above, ha="center", va="center", fontsize=_SMALL)
        return len(self.ribbons) * _RIBBON_HEIGHT

    def key(self, width: float) -> str:
        """What the numbers stand for, where names don't fit in their bands."""
        if not self.keyed:
            return ""
        lines = ["Stages:"]
        for number, stage in enumerate(self.stages, 1):
            entry = f"({number}) {_fit(stage, 60)}"
            if _inches(f"{lines[-1]}  {entry}") < width - 0.3:
                lines[-1] += f"  {entry}"
            else:
                lines.append(entry)
        return "\n".join(lines)

    def _fits(self, text: str, tokens: int) -> bool:
        return _inches(one_line(text)) <= tokens * self.inches_per_token


def _overall(comparison: Comparison) -> list[Cell]:
    """Each label's final bits per byte, averaged over the sets; nothing unless every run has every set."""
    cells = []
    for row, group in zip(final_rows(comparison), comparison.groups, strict=True):
        runs = len(group.final_runs)
        if any(len(cell.values) < runs for cell in row.bpb):
            return []
        seeds = zip(*(cell.values for cell in row.bpb), strict=True)
        cells.append(Cell([sum(seed) / len(seed) for seed in seeds], runs))
    return cells


def _draw_overall(axes: Axes, comparison: Comparison, cells: list[Cell]) -> None:
    across = axes.get_yaxis_transform()
    for index, (row, cell) in enumerate(zip(final_rows(comparison), cells, strict=True)):
        axes.axhline(index, color="black", alpha=0.08, linewidth=0.6)
        axes.plot(cell.values, [index] * len(cell.values), "|", color=colour(index), markersize=7)
        axes.plot([cell.mean], [index], **{**_look(index), "markersize": 7})
        above = across + ScaledTranslation(0, 0.06, axes.figure.dpi_scale_trans)
        words: dict[str, Any] = {"transform": above, "va": "bottom", "fontsize": _SMALL, "in_layout": False}
        axes.text(0, index, _fit(row.label, 24), **words)
        axes.text(1, index, cell.text, ha="right", color="#555555", **words)
    axes.set_ylim(len(cells) - 0.5, -0.7)
    axes.margins(x=0.12)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_xlabel("Bits per byte")
    axes.set_title("All sets: final mean", y=1, pad=5 + 72 * _RIBBON_HEIGHT)


def _seeds_key(comparison: Comparison) -> str:
    counts = {len(group.runs) for group in comparison.groups}
    if counts == {1}:
        return ""
    runs = f"{counts.pop()} runs" if len(counts) == 1 else "a label's runs"
    return f"Lines are means over {runs}, and shading is their range. Lower is better."


def _draw_legend(figure: Figure, comparison: Comparison) -> None:
    uneven = len({len(group.runs) for group in comparison.groups}) > 1
    labels = [
        _fit(group.label, 48) + (f" (n={len(group.runs)})" if uneven else "") for group in comparison.groups
    ]
    handles = [Line2D([], [], **_look(index)) for index in range(len(labels))]
    scores = [scores for validation in comparison.validations for scores in validation.sets.values()]
    if any(not math.isfinite(each.get(metric, 0)) for each in scores for metric in ("bpb", "forgetting")):
        labels.append("NaN or infinite")
        handles.append(Line2D([], [], color="#555555", linestyle="", marker="x", markersize=4))
    for marker, words in dict(
        MARKS[each.kind] for group in comparison.groups for each in group.decisions
    ).items():
        labels.append(words)
        handles.append(Line2D([], [], color="#555555", linestyle="", marker=marker, markersize=4))
    columns = max(1, int(figure.get_figwidth() / (1.15 * max(map(_inches, labels)) + 0.65)))
    lines = math.ceil(len(labels) / columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * (lines - 1))
    legend = figure.legend(
        handles,
        ["-"] * len(labels),
        loc="outside upper center",
        ncols=-(-len(labels) // lines),
        frameon=False,
    )
    # Some matplotlib versions drop a label that is given with a leading underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _fit(name: str, length: int) -> str:
    """Shorten in the middle: names in a sweep tend to differ at their ends."""
    text = one_line(name)
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"


def _inches(text: str) -> float:
    return text_to_path.get_text_width_height_descent(text, FontProperties(size=_SMALL), ismath=False)[0] / 72
