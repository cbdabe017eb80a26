"""Names stay unambiguous, and the import paths of earlier releases lead somewhere."""

import ast
from collections import Counter
from importlib import import_module

import pytest

from lm_datamodules.moved import MOVED
from tests.support.processes import ROOT


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "lm_datamodules").rglob("*.py")]
    names = Counter(
        node.name.lstrip("_") for tree in trees for node in tree.body if type(node) is ast.ClassDef
    )
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("old", MOVED)
def test_a_moved_module_gives_the_same_objects(old):
    module = import_module(f"lm_datamodules.{old}")
    for home in MOVED[old]:
        defined = vars(import_module(f"lm_datamodules.{home}"))
        own = {name for name, value in defined.items() if getattr(value, "__module__", "").endswith(home)}
        own -= {"__annotate__"}  # Python 3.14 gives each module one.
        assert own and all(getattr(module, name) is defined[name] for name in own)
