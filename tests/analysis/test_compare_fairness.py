"""`compare` on configs whose controls or scores could quietly be of something else."""

import json
from pathlib import Path

import pytest
import yaml

from lm_datamodules import CurriculumDataModule, StageDataModule, compare
from lm_datamodules.errors import ConfigError
from tests.analysis.test_compare import CORPORA, STAGES, config, fit_as_a_cluster_would
from tests.analysis.test_compare import folder as folder
from tests.support.data import documents, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::lm_datamodules.LMDataWarning")
COLLECT = {"seeds": 1, "output": "out", "train": False}
SHORT = [each | {"tokens_per_epoch": 192} for each in STAGES]


def trained(**settings):
    compare("run.yaml", **COLLECT, **settings)
    fit_as_a_cluster_would()
    return compare("run.yaml", **COLLECT, **settings)


def test_a_run_that_max_steps_ends_inside_a_stage_is_scored_there():
    config(stages=SHORT, trainer={"max_steps": 11})
    verdict = trained(vary={"model.learning_rate": [0.1]})
    assert {each.reason for each in verdict.contrasts} == {"one seed"}
    [file] = Path("out/run").rglob("curriculum.json")
    assert [each["step"] for each in json.loads(file.read_text())["validations"]] == [8, 11]
