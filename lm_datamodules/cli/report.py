"""`lightning report`: compare runs in an HTML page, a PNG and a short table."""

import argparse
from pathlib import Path

from lm_datamodules.analysis.report.page import write_report
from lm_datamodules.analysis.report.runs import load_runs
from lm_datamodules.analysis.report.tables import PANELS, summary
from lm_datamodules.terminal import one_line


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lightning report",
        description="Show what runs learned and forgot, in a self-contained HTML page and a PNG.",
        epilog="example: lightning report 'no replay=runs/r0-seed*' '5% replay=runs/r0.05-seed*'",
    )
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a curriculum.json, a folder that holds one or more, or a glob. LABEL=PATH names it; "
        "runs that share a label are averaged as seeds",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="the page to write, with a PNG beside it; or a .svg, .pdf or .png for the figure alone "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--panels",
        metavar="A,B",
        help=f"some of {', '.join(PANELS[:-1])} (default: all)",
    )
    options = parser.parse_intermixed_args(args)

    comparison = load_runs(options.runs)
    written = write_report(comparison, options.output, options.panels)
    print(summary(comparison), end="\n\n")
    for note in comparison.notes:
        print(f"Note: {one_line(note)}")
    print(f"Wrote {' and '.join(map(one_line, written))}")
