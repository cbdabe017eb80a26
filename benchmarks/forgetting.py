"""Compare `max_forgetting` with fixed replay ratios on the demo: `python -m benchmarks.forgetting FOLDER`.

A seed's first stage is trained once, and every run of that seed branches from its checkpoint. Results are
kept in the folder, so a second call runs only what is missing.
"""

import argparse
import json
import logging
import warnings
from pathlib import Path
from statistics import mean

from lightning.pytorch import Trainer, seed_everything
from lm_models import GPTModule

from lm_datamodules.cli.config import load_data
from lm_datamodules.config.parser import config_parser
from lm_datamodules.history import History
from lm_datamodules.terminal import format_table

LATER_STAGES, FIRST_STAGE_STEPS = ("reference", "code"), 400
RUNS = [f"replay_ratio={ratio}" for ratio in (0.05, 0.1, 0.15, 0.25, 0.4)]
RUNS += [f"max_forgetting={budget}" for budget in (0.05, 0.15)]


def fit(
    seed: int, setting: str, every: int, checkpoint: Path | None, max_steps: int = -1
) -> tuple[Trainer, History]:
    options = [f"--data.stages.{stage}.{setting}" for stage in LATER_STAGES]
    data, config = load_data(config_parser("fit", ""), ["--config=demo", f"--data.seed={seed}", *options])
    seed_everything(seed, verbose=False)
    trainer = Trainer(
        accelerator="cpu",
        gradient_clip_val=config.trainer.gradient_clip_val,
        # Validations change nothing in a run with a fixed ratio.
        val_check_interval=every if setting.startswith("max_forgetting") else 1.0,
        max_steps=max_steps,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(GPTModule(layers=3, heads=3, width=96, learning_rate=4e-3), data, ckpt_path=checkpoint)
    return trainer, data.history


def history_of(folder: Path, seed: int, setting: str, every: int) -> History:
    label = f"{setting},every={every}" if setting.startswith("max_forgetting") else setting
    checkpoint, file = folder / f"seed{seed}.ckpt", folder / label / f"seed{seed}" / "curriculum.json"
    if not checkpoint.exists():
        fit(seed, RUNS[1], every, None, FIRST_STAGE_STEPS)[0].save_checkpoint(checkpoint, weights_only=False)
    if not file.exists():
        fit(seed, setting, every, checkpoint)[1].save(file.parent)
    return History.from_dict(json.loads(file.read_text()))


def row_of(setting: str, histories: list[History]) -> list[object]:
    ends = [history.validations[-1].sets for history in histories]
    worst = [max(end[name]["forgetting"] for name in ("docstrings", "reference")) for end in ends]
    replayed = [
        sum(count for stage in history.stages for name, count in stage.tokens.items() if name != stage.name)
        for history in histories
    ]
    return [
        setting,
        ", ".join(f"{each:.3f}" for each in worst),
        ", ".join(f"{each / 1000:.0f}k" for each in replayed),
        f"{mean(end['code']['loss'] for end in ends):.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", nargs="+", default=RUNS, help="Each is a setting of the two later stages.")
    parser.add_argument("--every", type=int, default=25, help="Steps between validations, under a budget.")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    rows = [
        row_of(setting, [history_of(options.folder, seed, setting, options.every) for seed in options.seeds])
        for setting in options.runs
    ]
    print(format_table([["setting", "worst forgetting", "replayed tokens", "loss on code"], *rows]))


if __name__ == "__main__":
    main()
