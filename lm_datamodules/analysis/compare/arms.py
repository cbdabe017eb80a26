"""The configs that an experiment runs, each with its data opened and its run planned."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, get_loader

from lm_datamodules.analysis.compare.controls import Config, control_of
from lm_datamodules.analysis.compare.fairness import planned_differences, set_differences
from lm_datamodules.analysis.compare.served import Served
from lm_datamodules.analysis.compare.verdict import CONTROLS, Control
from lm_datamodules.analysis.plan.run import open_run
from lm_datamodules.analysis.report.tables import PANELS
from lm_datamodules.batches.run import Run
from lm_datamodules.batches.sets import validation_sets
from lm_datamodules.cli.config import dump_yaml
from lm_datamodules.cli.plan import load_run, run_parser
from lm_datamodules.errors import ConfigError, prefixing
from lm_datamodules.files.memo import digest
from lm_datamodules.files.names import redact

# An arm's name, and the arguments of its `fit`.
Asked = tuple[str, list[str]]
_OF_FIT = ("seed_everything", "trainer", "model", "data")
_RUN_OPTIONS = ("weights_only", "init_from", "checkpoint_minutes", "stage_checkpoints")


def compare_parser() -> ArgumentParser:
    parser = run_parser("compare")
    parser.epilog = None
    add = parser.add_argument
    add("--controls", nargs="*", choices=CONTROLS, help="Unset, mixed, unless there are other arms.")
    add("--vary", action="append", metavar="KEY=A,B", help="An arm for each value of any override.")
    add("--arm", action="append", metavar="NAME=FILE", help="An arm with this for its first config.")
    add("--seeds", type=int, default=3, help="Runs of each arm.")
    add("--output", type=str, default="runs/compare", help="The folder for the runs and the verdict.")
    add("--jobs", type=int, default=1, help="Runs that train at once.")
    add("--train", type=bool, default=True, help="If false, only write the configs and collect.")
    add("--panels", metavar="A,B", help=f"The figure's: some of {', '.join(PANELS)}. Unset, all.")
    return parser


@dataclass(frozen=True)
class Arm:
    name: str
    config: Config
    run: Run
    served: Served

    @classmethod
    def of(cls, name: str, args: list[str]) -> "Arm":
        """It tokenizes what the cache lacks, so that no run has to."""
        parser = compare_parser()
        data, settings, parsed = load_run(parser, args)
        if parsed.ckpt_path is not None:
            raise ConfigError(
                "each run resumes by itself, so drop `ckpt_path`. For weights, use `init_from`."
            )
        run = open_run(data, settings)
        if not run.last_step:
            raise ConfigError("the run has no end. Give its stage `epochs`, or set `trainer.max_steps`.")
        if not run.curriculum.having("val") or parsed.trainer.limit_val_batches == 0:
            raise ConfigError(
                "nothing is validated, so there is nothing to compare. Give it a validation set."
            )
        whole = get_loader("yaml")(parser.dump(parsed, skip_none=False))
        config = {key: whole[key] for key in _OF_FIT if whole.get(key) is not None}
        # The parser's dump leaves out the options that its help hides.
        config |= {key: parsed[key] for key in _RUN_OPTIONS if parsed[key] != parser.get_default(key)}
        if "seed" not in config["data"].get("init_args", ()):
            raise ConfigError(f"{config['data']['class_path']} takes no `seed`, which each run sets. Add it.")
        return cls(name, config, run, Served.planned(run))

    @property
    def steers_itself(self) -> bool:
        return any(stage.settings.steers_itself for stage in self.served.stages)

    @cached_property
    def contents(self) -> dict[str, str]:
        """A hash of each corpus's tokens, which may change under a config that doesn't."""
        splits = self.run.curriculum.splits
        return {
            name: digest([each[of].identity for of in ("train", "val") if of in each])
            for name, each in splits.items()
        }

    @cached_property
    def samples(self) -> dict[str, tuple[str, int]]:
        """The sets that are scored only in part, each with what tells that part from another."""
        opened, found = self.run.curriculum, {}
        limit = self.config["trainer"].get("limit_val_batches")
        for name, identity in validation_sets(opened).items():
            batching = opened.evaluation_batches(name, "val", self.run.settings).batching
            step = batching.batch_size * batching.processes
            batches = -(-batching.rows // step)
            most = batches if limit is None else limit if limit > 1 or type(limit) is int else limit * batches
            if (rows := min(batching.rows, int(most) * step)) < opened.evaluation_windows(name, "val").count:
                found[name] = identity["rows"], rows
        return found

    def other_samples(self, other: "Arm") -> list[str]:
        """The sets of which the two arms score different parts."""
        mine, theirs = self.samples, other.samples
        return [name for name in mine | theirs if mine.get(name) != theirs.get(name)]

    def control(self, control: Control, served: Served, devices: list[str]) -> "Arm":
        """With the tokens of `served`. It raises unless the control's own plan has them too."""
        config = control_of(self.config, control, self.run, served)
        with prefixing(f"The `{control}` control"):
            made = Arm.of(control, ["--config", dump_yaml(config), *devices])
            sets = (validation_sets(each.run.curriculum) for each in (self, made))
            if differences := [*planned_differences(served, made.served), *set_differences(*sets)]:
                remedy = "Write the control yourself, and give it with --arm."
                if any(
                    each.order_by and each.packing != "concat"
                    for each in self.run.curriculum.corpora.values()
                ):
                    remedy = "An order packs into other rows, so set the stages' `tokens_per_epoch`."
                raise ConfigError(f"it would differ from the config in {', '.join(differences)}. {remedy}")
            if sampled := self.other_samples(made):
                raise ConfigError(
                    f"`limit_val_batches` would score another part of '{sampled[0]}'. Use `val_tokens` "
                    "instead, or set that corpus's `val_batch_size`."
                )
        return made


def first_config(args: list[str]) -> tuple[int | None, str]:
    """The place of the argument that names it, and the name that it gives its arm."""
    for place, arg in enumerate(args):
        if arg.startswith("--config="):
            return place, Path(arg.partition("=")[2]).stem
        if place and args[place - 1] in ("-c", "--config"):
            return place, Path(arg).stem
    return None, "config"


def varied(args: list[str], keys: str, values: str | list[str]) -> Iterator[Asked]:
    """`keys` may list several, which each value sets together."""
    listed = [key.strip().lstrip("-") for key in keys.split(",")]
    values = _split(values) if isinstance(values, str) else values
    if not values or not all(listed):
        raise ConfigError(f"Can't vary {keys!r}. Write KEY=A,B, as in --vary model.learning_rate=1e-3,3e-3.")
    if seeded := {"data.seed", "data.init_args.seed", "seed_everything"}.intersection(listed):
        raise ConfigError(f"Can't vary `{seeded.pop()}`, which each run sets to its own seed. Use --seeds.")
    short = [key.removeprefix("data.stages.").removeprefix("data.corpora.") for key in listed]
    label = short[0].removeprefix("model.") if len(short) == 1 else short[0].rpartition(".")[2]
    for value in values:
        yield (
            f"{label}={redact(value, value)}",
            [*args, *(part for key in listed for part in (f"--{key}", value))],
        )


def _split(values: str) -> list[str]:
    """At the commas outside brackets and quotes, so that a value may be a ramp or a mix."""
    text = f"[{values}]"
    try:
        listed: Any = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return [value.strip() for value in values.split(",")]  # A glob such as *.txt isn't YAML.
    return [text[item.start_mark.index : item.end_mark.index] for item in listed.value]


def named_arm(args: list[str], given: str) -> Asked:
    """`FILE` or `NAME=FILE` stands in for the first config, and `NAME=OPTIONS` come after all others."""
    name, _, rest = ("", "", given) if "=" not in given or os.path.exists(given) else given.partition("=")
    if rest.lstrip().startswith("-"):
        return name or redact(rest), [*args, *shlex.split(rest)]
    place, _ = first_config(args)
    if place is None:
        return name or Path(rest).stem, ["--config", rest, *args]
    option = "--config=" * args[place].startswith("--config=")
    return name or Path(rest).stem, [*args[:place], option + rest, *args[place + 1 :]]


def as_option(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return yaml.safe_dump(value, default_flow_style=True, width=2**30).removesuffix("...\n").strip()
