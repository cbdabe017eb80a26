"""Tables of packing, order and scores."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from lm_datamodules.files.writing import open_temporary
from lm_datamodules.store.row_file import Table
from tests.store.helpers import ROOT

KILLED_BUILD = """
import os, pathlib, signal, sys
from lm_datamodules.store.row_file import write_table
write_table(pathlib.Path(sys.argv[1]), (os.kill(os.getpid(), signal.SIGKILL) for _ in "a"))
"""


def build(path):
    Table(path)._write([(np.array([[0, 5]]), np.array([1]))])


@pytest.mark.parametrize("is_built_already", [False, True])
def test_the_next_build_removes_what_a_killed_one_left(tmp_path, is_built_already):
    path = tmp_path / "rows" / "a.rows"
    if is_built_already:
        build(path)
    killed = subprocess.run([sys.executable, "-c", KILLED_BUILD, path], cwd=ROOT, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(path.parent.glob("*.partial"))
    in_use, file = open_temporary(path.parent)
    with file:
        build(path)
    assert set(path.parent.iterdir()) == {path, in_use}
