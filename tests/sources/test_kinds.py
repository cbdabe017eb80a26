"""Whether a folder means text or tokens, when it holds some of each."""

import numpy as np
import pytest

from lm_datamodules.errors import SourceError
from lm_datamodules.sources.kinds import is_token_path
from tests.support.token_files import nanogpt, write


@pytest.mark.parametrize(
    "ending", ["json.gz", "json", "md", "rst", "text", "pq", "feather", "JSONL.ZST", "md.xz"]
)
def test_a_stray_array_beside_any_kind_of_text_is_not_trained_on(tmp_path, ending):
    write(tmp_path / f"part-0.{ending}", b'{"text": "a"}')
    np.save(tmp_path / "labels.npy", np.arange(20))
    for value in (tmp_path, tmp_path / "*"):
        with pytest.raises(SourceError, match=f"both token files .*labels.npy.* and text .*part-0.{ending}"):
            is_token_path(value)


@pytest.mark.parametrize(
    "name", ["clinical_notes.json", "state_of_the_union.json", "notes-01.md", "index.rst"]
)
def test_text_that_is_named_like_a_description_is_not_passed_over(tmp_path, name):
    write(tmp_path / name, b'[\n {"text": "a"}, {"text": "b"}]')
    np.save(tmp_path / "labels.npy", np.arange(20))
    with pytest.raises(SourceError, match=f"both token files .* and text .*{name}"):
        is_token_path(tmp_path)


def test_larger_files_of_no_known_format_are_refused(tmp_path):
    write(tmp_path / "part-00000", b"Some text. " * 9000)
    np.save(tmp_path / "labels.npy", np.arange(20))
    with pytest.raises(SourceError, match=r"larger files that may be text: .*part-00000"):
        is_token_path(tmp_path)


def test_files_that_describe_the_tokens_are_not_taken_for_text(tmp_path):
    nanogpt(tmp_path / "a.bin")
    for name in ("NOTES.md", "meta.json", "dataset_info.json", "special_tokens_map.json", "run-stats.json"):
        write(tmp_path / name, b"[]")
    assert is_token_path(tmp_path)
    write(tmp_path / "executor.json", b'{"tasks": 4}')
    assert is_token_path(tmp_path)
