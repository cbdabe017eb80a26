"""The figure's token axis with its stages, and the colours and sizes that it shares with the panels."""

from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import Affine2D, BboxTransformTo, ScaledTranslation, blended_transform_factory

from lm_datamodules.analysis.compare.verdict import CONTROLS
from lm_datamodules.analysis.report.runs import Comparison, schedules, unique
from lm_datamodules.analysis.report.tables import token_unit
from lm_datamodules.terminal import one_line

# Okabe and Ito's colour-blind safe palette, without its yellow.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
RIBBON_HEIGHT = 0.17  # inches
SMALL = 8  # points


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


class Timeline:
    """The token axis and its stages: bands if all runs agree on them, else a ribbon for each label."""

    def __init__(self, comparison: Comparison, panel_width: float) -> None:
        # A control has its config's stages under other names.
        controls = CONTROLS if comparison.verdict else ()
        groups = list(enumerate(comparison.groups))
        groups = [(i, group) for i, group in groups if group.label not in controls] or groups
        distinct = schedules(run for _, group in groups for run in group.runs)
        self.shared = len(distinct) == 1
        self.ribbons = [(distinct[0].bands, "#777777")]
        if not self.shared:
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
        inches = Affine2D().scale(1, RIBBON_HEIGHT) + axes.figure.dpi_scale_trans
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
                    axes.text(*middle, text, transform=above, ha="center", va="center", fontsize=SMALL)
        return len(self.ribbons) * RIBBON_HEIGHT

    def key(self, width: float) -> str:
        """What the numbers stand for, where names don't fit in their bands."""
        if not self.keyed:
            return ""
        lines = ["Stages:"]
        for number, stage in enumerate(self.stages, 1):
            entry = f"({number}) {shortened(stage, 60)}"
            if width_of(f"{lines[-1]}  {entry}") < width - 0.3:
                lines[-1] += f"  {entry}"
            else:
                lines.append(entry)
        return "\n".join(lines)

    def _fits(self, text: str, tokens: int) -> bool:
        return width_of(one_line(text)) <= tokens * self.inches_per_token


def shortened(name: str, length: int) -> str:
    """Shorten in the middle: names in a sweep tend to differ at their ends."""
    text = one_line(name)
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"


def width_of(text: str) -> float:
    return text_to_path.get_text_width_height_descent(text, FontProperties(size=SMALL), ismath=False)[0] / 72
