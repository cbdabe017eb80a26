"""The modern recipe learns faster, by the benchmark that the docs quote."""

import pytest

from benchmarks import learning


@pytest.mark.slow
def test_on_the_demo_modern_is_ahead_after_the_same_steps(capsys):
    small = ["--model.layers=1", "--trainer.limit_val_batches=2"]
    learning.main(["--steps", "60", "--seeds", "0", "--config", "demo", *small])
    classic, modern = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert (classic[1], modern[1]) == ("60", "60")
    assert float(modern[2]) < float(classic[2]) - 0.1
