"""The report's panel of the mix: each corpus's share of the tokens served, over the run."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from lm_datamodules.analysis.report.runs import Comparison, Group, RecordedRun
from lm_datamodules.decisions import Decision

# Paul Tol's light scheme, which stands apart from the labels' colours. The grey is for all the rest.
_FILLS = ("#77AADD", "#EE8866", "#44BB99", "#EEDD88", "#FFAABB", "#99DDFF", "#BBCC33", "#AAAA00", "#DDDDDD")
# Each kind of decision's marker, and its name in the legend.
MARKS = {
    "set_mix": ("|", "new mix"),
    "end_stage": ("v", "early end"),
    "cool_down": ("v", "early end"),
    "end_epoch": ("v", "early end"),
    "skip": (">", "skip"),
    "accept_changes": ("P", "new settings"),
}
_MOST_MARKS = 400


def distinct_mixes(comparison: Comparison) -> list[tuple[Group, RecordedRun]]:
    """The furthest run of each label that mixes several corpora otherwise than the labels before it."""
    found: dict[str, tuple[Group, RecordedRun]] = {}
    for group in comparison.groups:
        run = max(group.runs, key=lambda run: run.history.tokens)
        stages = run.history.stages
        if len({name for stage in stages for name in stage.tokens}) > 1:
            found.setdefault(repr([(each.name, each.tokens, each.slices) for each in stages]), (group, run))
    return list(found.values())


def largest_corpora(runs: list[RecordedRun]) -> list[str]:
    """Those that get a colour of their own, in the order in which they first come."""
    tokens = Counter[str]()
    for stage in (stage for run in runs for stage in run.history.stages):
        tokens.update(stage.tokens)
    named = {name for name, _ in tokens.most_common(len(_FILLS) - 1)}
    return [name for name in tokens if name in named]


def draw_decisions(axes: Axes, decisions: list[Decision], colour: str, level: int = 0) -> None:
    """Marks along the foot of a panel. A run may decide at every step, so near ones are drawn as one."""
    end = axes.get_xlim()[1]
    foot = axes.get_xaxis_transform()
    for marker in dict.fromkeys(marker for marker, _ in MARKS.values()):
        own = {
            each.tokens * _MOST_MARKS // end: each.tokens
            for each in decisions
            if MARKS[each.kind][0] == marker
        }
        if own:
            heights = np.full(len(own), 0.025 + 0.04 * level)
            look: dict[str, Any] = {"color": colour, "markersize": 4, "transform": foot, "gid": "decisions"}
            axes.plot(list(own.values()), heights, marker, markeredgewidth=0.8, **look)


def draw_mix(axes: Axes, run: RecordedRun, corpora: list[str], names: list[str]) -> None:
    """`names` are how the legend spells `corpora`."""
    parts = [
        part for stage in run.history.stages for part in stage.slices or [stage.tokens] if any(part.values())
    ]
    totals = np.array([sum(part.values()) for part in parts], np.float64)
    tokens = np.array([[part.get(name, 0) for part in parts] for name in corpora], np.float64)
    if (rest := totals - tokens.sum(axis=0)).any():
        tokens = np.vstack([tokens, rest])
        names = [*names, "others"]
    tops = np.vstack([np.zeros_like(totals), tokens.cumsum(axis=0) / totals])
    edges = np.append(0, totals.cumsum())
    areas = [
        axes.stairs(top, edges, baseline=bottom, fill=True, color=fill, linewidth=0)
        for bottom, top, fill in zip(tops[:-1], tops[1:], _FILLS, strict=False)
    ]
    draw_decisions(axes, run.history.decisions, "#222222")
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("Share of tokens")
    legend = axes.legend(
        areas,
        ["-"] * len(areas),
        loc="upper center",
        bbox_to_anchor=(0.5, -0.22),
        ncols=3,
        frameon=False,
        fontsize=8,
        handlelength=1,
        columnspacing=1,
    )
    # Some matplotlib versions drop a label that is given with a leading underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)
