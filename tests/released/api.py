"""The public names, signatures and command options, as plain values that a fixture can hold."""

import argparse
import dataclasses
import inspect
from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name
from unittest import mock

from lm_datamodules.cli import main

PACKAGES = ["lm_datamodules", "lm_datamodules.sources", "lm_datamodules.sources.tokens"]
PACKAGES += ["lm_datamodules.tokenization", "lm_models"]
# What those names take, return or raise.
REACHABLE = {
    "analysis.inspect_result": "InspectedBatch InspectedRow Inspection Passage Segment",
    "analysis.overlap": "Overlap",
    "analysis.plan_result": "Plan PlannedEpochs PlannedShare PlannedStage PlannedWindows",
    "base": "BaseDataModule",
    "cli": "main",
    "documents": "ArrayFile Chat Document IGNORED LongText Message Skipped TokenFile",
    "errors": "BadRecordError ConfigError ResumeError SourceError StoreError TokenizerError",
    "history": "History StageRecord Validation",
    "loading.batches": "Batch",
    "loading.cursor": "CHECKPOINT_KEY",
    "loading.loader": "Loader TrainingLoader",
    "loading.run": "Progress",
    "settings": "BatchFormat Packing",
    "sources.hub_corpora": "TinyShakespeareSource WikiTextArticles",
    "stage": "SourceLike",
    "store.corpus": "SplitName",
    "store.export": "Vocabulary export",
    "tokenization.training": "train_bpe",
}


def import_paths():
    """Each public name where it is offered, and where it is defined."""
    paths = [f"lm_datamodules.{module}:{name}" for module in REACHABLE for name in REACHABLE[module].split()]
    for package in PACKAGES:
        for name in import_module(package).__all__:
            paths += [f"{package}:{name}", f"{resolve_name(f'{package}:{name}').__module__}:{name}"]
    return sorted(set(paths))


def members(path):
    """The parameters of a function, or of each public member of a class. None for a plain attribute."""
    value = resolve_name(path)
    if not inspect.isclass(value):
        return {"": parameters(value)}
    ours = [each for each in value.__mro__ if each.__module__.startswith("lm_")]
    names = {name for each in ours for name in vars(each) if name == "__init__" or name[0] != "_"}
    found = {name: parameters(getattr(value, name)) for name in sorted(names)}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return found | {field.name: None for field in fields}


def parameters(function):
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def options(command):
    """Each argument's default, its choices and whether it is required. The Trainer's own are left out."""
    parsers = []
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", lambda self, *_: parsers.append(self)),
        suppress(SystemExit),
    ):
        main([command, "--help"])
    return {
        name: [repr(action.default), list(action.choices or ()), action.required]
        for action in parsers[0]._actions
        for name in action.option_strings or [action.dest]
        if not name.startswith(("--trainer.", "--print_shtab", "--print_completion"))
    }
