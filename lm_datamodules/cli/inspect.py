"""`inspect`: show the text of one optimizer step."""

import sys
from contextlib import redirect_stdout

from lm_datamodules.analysis.inspect.build import inspect_step
from lm_datamodules.cli.plan import follow_checkpoint, load_run, planning_parser, show


def main(args: list[str]) -> None:
    parser = planning_parser("inspect")
    parser.add_argument(
        "--step", type=int, required=True, help="From 0, as in the `step` column of the logged training loss."
    )
    data, settings, config = load_run(parser, args)
    with redirect_stdout(sys.stderr):  # A user's source or filter may print.
        inspection = inspect_step(data, config.step, settings, follow_checkpoint(data, settings, config))
    show(inspection.to_json() if config.json else str(inspection))
