"""`fit`, `validate` and `test`, on LightningCLI."""

import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from lm_datamodules.base import BaseDataModule
from lm_datamodules.cli.building import REFUSALS, naming_constructors, refused
from lm_datamodules.cli.config import add_model_and_data, parse
from lm_datamodules.cli.places import ConfigPlace
from lm_datamodules.errors import ConfigError, LMDataWarning, did_you_mean
from lm_datamodules.files.names import is_url, nearest_file
from lm_datamodules.history import History
from lm_datamodules.terminal import format_table
from lm_datamodules.trainer.checkpoints import Need, checkpoints_in, furthest


def main(args: list[str]) -> None:
    warnings.filterwarnings("ignore", "Starting from v1.9.0, `tensorboardX`")  # The CSV logger does as well.
    _CLI(
        args=args,
        seed_everything_default=0,
        trainer_defaults={"callbacks": [_LossTable()]},
        save_config_kwargs={"overwrite": True},
        parser_kwargs={"prog": "lightning", "exit_on_error": False},
        # Its checkpoints would name the parser in their hyperparameters, and need it to load.
        load_from_checkpoint_support=False,
        auto_configure_optimizers=False,
    )


class _CLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        add_model_and_data(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        self.config = parse(parser, args, self._parser(args[0]))

    def instantiate_classes(self) -> None:
        with naming_constructors(self.config[self.subcommand]):
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        try:
            return super().instantiate_trainer(**kwargs)
        except REFUSALS as error:
            raise refused(error, ConfigPlace(name="trainer")) from None

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's hyperparameters silently override the command line."""

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        arguments = super()._prepare_subcommand_kwargs(subcommand)
        given = arguments.get("ckpt_path")
        if given is None and subcommand != "fit":
            warnings.warn("No --ckpt_path is given, so the model is scored as built.", LMDataWarning, 1)
        elif str(given) == "last":
            arguments["ckpt_path"] = self._find_last(
                subcommand == "fit", arguments.get("weights_only") is not False
            )
        elif given not in (None, "hpc") and not is_url(str(given)) and not Path(given).exists():
            remedy = did_you_mean(nearest_file(str(given))) or " Give a .ckpt file, or `last`."
            raise ConfigError(f"There is no checkpoint {given}.{remedy}")
        return arguments

    def _find_last(self, fitting: bool, weights_only: bool) -> str | None:
        """Lightning looks only in this run's own version folder, which is new and so empty."""
        trainer, logger = self.trainer, self.trainer.logger
        versions = "" if logger is None else f"{logger.name}/*/" if logger.name else "*/"
        usual = (
            str((logger and logger.save_dir) or trainer.default_root_dir),
            f"{versions}checkpoints/*.ckpt",
        )
        folders = {getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks} or {None}
        places = [(str(folder), "*.ckpt") if folder else usual for folder in folders]
        places.append((trainer.default_root_dir, "hpc_ckpt_*.ckpt"))
        paths = [path for place in places for path in checkpoints_in(*place)]
        resuming: Need = "position" if isinstance(self.datamodule, BaseDataModule) else "resume"
        last = furthest(
            paths, resuming if fitting else "weights", weights_only, quiet=not trainer.is_global_zero
        )
        if last is None and not fitting:
            raise ConfigError(
                f"There is no checkpoint to take as `last` under {trainer.default_root_dir}. "
                "Run `fit` first, or give a .ckpt file."
            )
        if last is None and trainer.is_global_zero:  # So that one command can both start and resume a job.
            message = f"There is no checkpoint under {trainer.default_root_dir}, so the run starts afresh."
            warnings.warn(message, LMDataWarning, stacklevel=1)
        return last


class _LossTable(Callback):
    """Ends a run with each validation set's loss after each stage."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        history = getattr(trainer.datamodule, "history", None)  # type: ignore[attr-defined]
        if not (trainer.is_global_zero and isinstance(history, History) and history.validations):
            return
        shown = [each for each in history.validations if each.stage_end or each is history.validations[-1]]
        sets = list(dict.fromkeys(name for each in shown for name in each.sets))
        rows: list[list[object]] = [["after stage", "step", "tokens", *sets]]
        for each in shown:
            losses = [f"{each.sets[name]['loss']:.3f}" if name in each.sets else "-" for name in sets]
            label = each.stage if each.stage_end or history.finished else f"{each.stage} (so far)"
            rows.append([label, f"{each.step:,}", f"{each.tokens:,}", *losses])
        if trainer.progress_bar_callback is not None:  # A live bar would be drawn again below the table.
            trainer.progress_bar_callback.teardown(trainer, pl_module, "fit")
        print(f"\nValidation loss, in nats per token\n{format_table(rows)}", flush=True)
