"""Read a training config and its overrides, the same way for every command."""

import re
from argparse import SUPPRESS, ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ActionConfigFile, ArgumentParser, Namespace, _typehints, get_loader, set_dumper
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

import lm_datamodules
from lm_datamodules.cli.help import help_topic, show_help
from lm_datamodules.config.building import naming_constructors
from lm_datamodules.config.mistakes import explain, no_such_setting, shortened
from lm_datamodules.config.places import ConfigPlace, as_plain
from lm_datamodules.config.schema import SECTIONS
from lm_datamodules.config.secrets import with_secrets
from lm_datamodules.datamodules.base import BaseDataModule
from lm_datamodules.errors import ConfigError, did_you_mean, nearest
from lm_datamodules.files.names import nearest_file

# With NAME.SETTING after them, these override one entry. The parser would replace all its settings.
_SCHEDULE_OPTIONS = ("--model.stage_schedules.", "--model.init_args.stage_schedules.")
_NAMED_OPTIONS = ("--data.stages.", "--data.corpora.", *_SCHEDULE_OPTIONS)
# Without a `class_path`, `model` and `data` hold these classes' settings. They are arguments and not the
# parser's defaults, because a default class would pass its own defaults on to the class that replaces it.
_DEFAULT_CLASSES = [f"--{part}={SECTIONS[part].class_path}" for part in ("model", "data")]


class _QuotingDumper(yaml.SafeDumper):
    """The parser reads 1e3 as a number. PyYAML doesn't, and so would write that text without quotes."""


_QuotingDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), "-+0123456789"
)


def dump_yaml(config: Any) -> str:
    return yaml.dump(config, Dumper=_QuotingDumper, allow_unicode=True, sort_keys=False)


def _ints_first(*arguments: Any, **options: Any) -> list[Any]:
    """The order in which the parser tries a union's types. As a float, 1 batch would become 100% of them.

    `typing` caches unions regardless of order, so whichever package is imported first decides theirs.
    """
    types = list(_in_given_order(*arguments, **options))
    if int in types and float in types[: types.index(int)]:
        types.remove(int)
        types.insert(types.index(float), int)
    return types


set_dumper("yaml", dump_yaml)
_in_given_order = _typehints.sort_subtypes_for_union
_typehints.sort_subtypes_for_union = _ints_first


def add_model_and_data(parser: ArgumentParser) -> None:
    parser.add_subclass_arguments(LightningModule, "model", fail_untyped=False)
    parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False)


def add_run_options(parser: ArgumentParser, command: str) -> None:
    """Ours beside LightningCLI's. A command passes over those of others, so that it reads a fit's config."""

    def add(option: str, hint: Any, default: Any, text: str, commands: Sequence[str] = ("fit",)) -> None:
        parser.add_argument(
            option, type=hint, default=default, help=text if command in commands else SUPPRESS
        )

    add(
        "--init_from",
        str | None,
        None,
        "Take only the weights of this .ckpt file, or of the last in a run's folder. A checkpoint that "
        "--ckpt_path finds comes first.",
        ("fit", "validate", "test"),
    )
    add(
        "--skip_steps",
        int | None,
        None,
        "Pass over the batches of so many steps after the .ckpt file that --ckpt_path names.",
    )
    add("--checkpoint_minutes", float, 30.0, "Save last.ckpt this often. 0 turns that off.")
    add("--stage_checkpoints", bool, True, "Keep a checkpoint of each stage's end, as stage-NAME.ckpt.")


def config_parser(command: str, description: str) -> ArgumentParser:
    """A parser for a command that takes all that `fit` takes. The command adds its own options."""
    parser = ArgumentParser(prog=f"lightning {command}", description=description, exit_on_error=False)
    parser.add_argument(
        "-c", "--config", action=ActionConfigFile, help="A YAML file, or a shipped config's name."
    )
    for ignored in ("seed_everything", "ckpt_path", "weights_only"):
        parser.add_argument(f"--{ignored}", type=Any, help=SUPPRESS)
    add_run_options(parser, command)
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False, sub_configs=True)
    add_model_and_data(parser)
    return parser


def load_data(parser: ArgumentParser, args: Sequence[str]) -> tuple[BaseDataModule, Namespace]:
    """The DataModule and the parsed config. No model or Trainer is built."""
    config = parse(parser, args)
    builder = ArgumentParser()
    builder.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False)
    with naming_constructors(Namespace(data=config.data)):
        data = builder.instantiate(Namespace(data=config.data)).data
    if not isinstance(data, BaseDataModule):
        raise ConfigError(f"`data` is a {type(data).__name__}. This command needs a stage or a curriculum.")
    return data, config


def parse(parser: ArgumentParser, args: Sequence[str], subparser: ArgumentParser | None = None) -> Namespace:
    """Parse `args`, with shipped configs found by name and stages and corpora overridden by name.

    With a `subparser`, `args` start with its command.
    """
    own = subparser or parser
    command, args = (list(args[:1]), args[1:]) if subparser else ([], args)
    prefix = f"{command[0]}." if command else ""
    args = [part for arg in args for part in _split_option(arg)]
    if (topic := help_topic(args)) is not None:
        show_help(own, (command or own.prog.split())[-1], topic)
        raise SystemExit(0)
    if not any(arg.startswith(("-c", "--config", "--data", "-h")) or "help" in arg for arg in args):
        raise ConfigError(f"Give a config with --config: a YAML file, or one of {', '.join(_shipped())}.")
    plain, overrides, remaining = [], [], iter(args)
    for arg in remaining:
        if arg in ("-c", "--config"):
            plain += [arg, _find_config(next(remaining, ""))]
        elif arg.startswith(_NAMED_OPTIONS) and arg.split(".", 2)[2].partition("=")[0] != "help":
            overrides.append((arg, next(remaining, None)))
        else:
            plain.append(arg)
    plain = [*_DEFAULT_CLASSES, *plain]
    printing = [arg for arg in plain if overrides and arg.startswith("--print_config")]
    with _explaining(own, plain):
        config = parser.parse_args([*command, *(arg for arg in plain if arg not in printing)])
    if not overrides:
        return with_secrets(config)
    parts = dict.fromkeys(option[2:].partition(".")[0] for option, _ in overrides)
    edited = {part: as_plain(config[prefix + part]) for part in parts}
    steps = []
    for option, value in overrides:
        if option.startswith(_SCHEDULE_OPTIONS):
            _override_schedule(edited["model"], option, value)
        else:
            _override(edited["data"], option, value)
        steps.append((option, deepcopy(edited)))
    for part in parts:  # Emptied first, or the parser would merge the old stages into the new.
        config[prefix + part] = None
    update = {command[0]: edited} if command else edited
    with _explaining(own, [], steps):
        config = parser.parse_object(update, config)
    if printing:
        dumped = get_loader("yaml")(parser.dump(config, skip_none=False))
        print(dump_yaml(dumped[command[0]] if command else dumped), end="")
        raise SystemExit(0)
    return with_secrets(config)


@contextmanager
def _explaining(
    parser: ArgumentParser, args: Sequence[str], later: Sequence[tuple[str, Any]] = ()
) -> Iterator[None]:
    try:
        yield
    # Some mistakes, such as a number for a key, trip the parser up before it can refuse them.
    except (ArgumentError, AttributeError, TypeError, ValueError) as refusal:
        if mistake := explain(refusal, parser, args, later):
            raise mistake from None
        if isinstance(refusal, ArgumentError):
            raise shortened(refusal, args) from None
        raise


def _split_option(arg: str) -> list[str]:
    return arg.split("=", 1) if arg.startswith(("--config=", *_NAMED_OPTIONS)) else [arg]


def _shipped() -> dict[str, Path]:
    package = Path(lm_datamodules.__file__).parent
    # In a wheel the configs are inside the package; in a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find_config(given: str) -> str:
    if "\n" in given:  # The YAML itself, which then needs no file that would hold its credentials.
        return given
    if Path(given).exists() and not Path(given).is_dir():
        return given
    shipped = _shipped()
    if (name := given.removesuffix(".yaml")) in shipped:
        return str(shipped[name])
    meant = did_you_mean(nearest_file(given) or nearest(name, shipped))
    raise ConfigError(
        f"There is no config file {given!r}.{meant} The shipped configs are {', '.join(shipped)}."
    )


def _override_schedule(model: dict[str, Any], option: str, text: str | None) -> None:
    name, _, setting = option.partition("stage_schedules.")[2].partition(".")
    if not setting or text is None:
        raise ConfigError(f"Can't apply {option}. Write --model.stage_schedules.NAME.SETTING VALUE.")
    settings = model.setdefault("init_args", {})
    stages = settings["stage_schedules"] = settings.get("stage_schedules") or {}
    stages[name] = {**stages.get(name, {}), setting: get_loader("yaml")(text)}


def _override(data: dict[str, Any], option: str, text: str | None) -> None:
    _, listed, name, *path = option.split(".")
    entries = data["init_args"].get(listed) or ([data] if listed == "stages" else [])
    named = {entry["init_args"].get("name"): entry for entry in entries}
    if name not in named or not path or text is None:
        choice = (
            f"where NAME is one of {', '.join(map(str, named))}"
            if named
            else f"but this config has no {listed}"
        )
        meant = "" if name in named else did_you_mean(nearest(name, map(str, named)))
        raise ConfigError(f"Can't apply {option}. Write --data.{listed}.NAME.SETTING VALUE, {choice}.{meant}")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text  # A glob such as *.txt isn't YAML.
    holder = named[name]
    for key in path[:-1]:
        settings = _settings_of(holder, key)
        holder = settings[key] = settings.get(key) or {}
        if not isinstance(holder, dict):
            raise ConfigError(f"Can't apply {option}: `{key}` has no settings of its own.")
    settings = _settings_of(holder, path[-1])
    if settings is not holder and path[-1] not in settings:
        raise no_such_setting(ConfigPlace(option).child(path[-1]), settings, holder["class_path"])
    settings[path[-1]] = text if text == "-" else value


def _settings_of(holder: dict[str, Any], key: str) -> dict[str, Any]:
    """Where `key` belongs in `holder`: `init_args` may be left out of an option."""
    is_class = "class_path" in holder and key not in ("class_path", "init_args")
    return holder.setdefault("init_args", {}) if is_class else holder
