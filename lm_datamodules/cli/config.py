"""Read a training config and its overrides, the same way for every command."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ActionConfigFile, ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

import lm_datamodules
from lm_datamodules.base import BaseDataModule
from lm_datamodules.errors import ConfigError

# `--data.LIST.NAME.SETTING` overrides one entry of these lists.
_NAMED_OPTIONS = ("--data.stages.", "--data.corpora.")
# Without a `class_path`, `model` and `data` hold these classes' settings. They are arguments and not the
# parser's defaults, because a default class would pass its own defaults on to the class that replaces it.
_DEFAULT_CLASSES = ["--model=lm_models.GPTModule", "--data=lm_datamodules.CurriculumDataModule"]


def add_model_and_data(parser: ArgumentParser) -> None:
    parser.add_subclass_arguments(LightningModule, "model", fail_untyped=False)
    parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False)


def config_parser(command: str, description: str) -> ArgumentParser:
    """A parser for a command that takes all that `fit` takes. The command adds its own options."""
    parser = ArgumentParser(prog=f"lightning {command}", description=description)
    parser.add_argument(
        "-c", "--config", action=ActionConfigFile, help="A YAML file, or a shipped config's name."
    )
    for ignored in ("seed_everything", "ckpt_path", "weights_only"):
        parser.add_argument(f"--{ignored}", type=Any, help="==SUPPRESS==")
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False, sub_configs=True)
    add_model_and_data(parser)
    return parser


def load_data(parser: ArgumentParser, args: Sequence[str]) -> tuple[BaseDataModule, Namespace]:
    """The DataModule and the parsed config. No model or Trainer is built."""
    config = parse(parser, args)
    builder = ArgumentParser()
    builder.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False)
    data = builder.instantiate(Namespace(data=config.data)).data
    if not isinstance(data, BaseDataModule):
        raise ConfigError(f"`data` is a {type(data).__name__}. This command needs a stage or a curriculum.")
    return data, config


def parse(parser: ArgumentParser, args: Sequence[str], prefix: str = "") -> Namespace:
    """Parse `args`, with shipped configs found by name and stages and corpora overridden by name."""
    args = [part for arg in args for part in _split_option(arg)]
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
    after_command = 1 if prefix else 0
    plain[after_command:after_command] = _DEFAULT_CLASSES
    if not overrides:
        return parser.parse_args(plain)
    printing = [arg for arg in plain if arg.startswith("--print_config")]
    config = parser.parse_args([arg for arg in plain if arg not in printing])
    data = _as_plain(config[f"{prefix}data"])
    for option, value in overrides:
        _override(data, option, value)
    # Emptied first, or the parser would merge the old stages into the new.
    config[f"{prefix}data"] = None
    update = {prefix.rstrip("."): {"data": data}} if prefix else {"data": data}
    config = parser.parse_object(update, config)
    if printing:
        dumped = yaml.safe_load(parser.dump(config, skip_none=False))
        print(yaml.safe_dump(dumped[prefix.rstrip(".")] if prefix else dumped, sort_keys=False), end="")
        raise SystemExit(0)
    return config


def _split_option(arg: str) -> list[str]:
    return arg.split("=", 1) if arg.startswith(("--config=", *_NAMED_OPTIONS)) else [arg]


def _shipped() -> dict[str, Path]:
    package = Path(lm_datamodules.__file__).parent
    # In a wheel the configs are inside the package; in a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find_config(given: str) -> str:
    if Path(given).exists() and not Path(given).is_dir():
        return given
    shipped = _shipped()
    if (name := given.removesuffix(".yaml")) in shipped:
        return str(shipped[name])
    raise ConfigError(f"There is no config file {given!r}. The shipped configs are {', '.join(shipped)}.")


def _as_plain(value: Any) -> Any:
    if isinstance(value, Namespace):
        value = value.as_dict()
    if isinstance(value, dict):
        return {key: _as_plain(item) for key, item in value.items()}
    return [_as_plain(item) for item in value] if isinstance(value, list) else value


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
        raise ConfigError(f"Can't apply {option}. Write --data.{listed}.NAME.SETTING VALUE, {choice}.")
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
        known = get_close_matches(path[-1], settings) or list(settings)
        raise ConfigError(f"Can't apply {option}: no such setting. Try {', '.join(known)}.")
    settings[path[-1]] = text if text == "-" else value


def _settings_of(holder: dict[str, Any], key: str) -> dict[str, Any]:
    """Where `key` belongs in `holder`: `init_args` may be left out of an option."""
    is_class = "class_path" in holder and key not in ("class_path", "init_args")
    return holder.setdefault("init_args", {}) if is_class else holder
