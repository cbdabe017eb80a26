"""How fast a config's model learns, as it is and with the `modern` overlay.

    python -m benchmarks.learning --steps 300 2000 --config shakespeare

Options that it doesn't know go to `lightning fit`. Each length is a run of its own, with a whole schedule.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean

from lightning.pytorch import Callback

from lm_datamodules import cli

OVERLAYS = {"classic": [], "modern": ["--config", "modern"]}


class TrainingClock(Callback):
    """Writes a run's last validation loss, and the CPU time that it took apart from validation."""

    def on_train_start(self, trainer, module):
        self.seconds = -time.process_time()

    def on_validation_start(self, trainer, module):
        self.seconds += time.process_time()

    def on_validation_end(self, trainer, module):
        self.seconds -= time.process_time()

    def on_train_end(self, trainer, module):
        last = trainer.datamodule.history.validations[-1]
        loss = mean(scores["loss"] for scores in last.sets.values())
        result = {"steps": last.step, "loss": loss, "seconds": self.seconds + time.process_time()}
        Path(trainer.default_root_dir, "result.json").write_text(json.dumps(result))


def fit(arguments: list[str], steps: int | None, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        settings = {
            "seed_everything": seed,
            "data.seed": seed,
            "trainer.default_root_dir": folder,
            "trainer.accelerator": "cpu",
            "trainer.callbacks": '["benchmarks.learning.TrainingClock"]',
            "trainer.enable_checkpointing": "false",
            "trainer.enable_progress_bar": "false",
            "trainer.num_sanity_val_steps": 0,
        }
        if steps:
            lengths = ("trainer.max_steps", "trainer.val_check_interval", "model.schedule_steps")
            settings |= dict.fromkeys(lengths, steps) | {"trainer.check_val_every_n_epoch": "null"}
        cli.main(["fit", *arguments, *(f"--{key}={value}" for key, value in settings.items())])
        return json.loads(Path(folder, "result.json").read_text())


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--steps", type=int, nargs="+", default=[None], help="Unset, the whole curriculum.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--recipes", choices=OVERLAYS, nargs="+", default=list(OVERLAYS))
    options, arguments = parser.parse_known_args(args)
    print("| Recipe | Steps | Validation loss | By seed | CPU seconds |\n|---|---|---|---|---|")
    for steps in options.steps:
        for recipe in options.recipes:
            runs = [fit(arguments + OVERLAYS[recipe], steps, seed) for seed in options.seeds]
            loss, seconds = (mean(run[key] for run in runs) for key in ("loss", "seconds"))
            each = ", ".join(f"{run['loss']:.3f}" for run in runs)
            print(f"| {recipe} | {runs[0]['steps']:,} | {loss:.3f} | {each} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
