import glob
import os

import pytest

from lm_datamodules.sources import FileSource, finding
from tests.support.reading import texts, write


@pytest.mark.parametrize(
    "pattern",
    ["*.txt", "**/*.txt", "**/**/*.txt", "./**/*.txt", "**", "**/*", "d/**/*.txt", "*/*.txt", "*/b.txt",
     "d/**", "d/.*.txt", "d//*.txt", "[d]/?.txt", "d/*/../*.txt", "link/*.txt", "{root}/**/*.txt"],
)  # fmt: skip
def test_a_glob_finds_the_files_that_pythons_does(tmp_path, monkeypatch, pattern):
    for name in ("a.txt", "d/b.txt", "d/.c.txt", "d/e/f.txt", "d/e/g.md", ".h/i.txt", "[x]/j.txt"):
        write(tmp_path / name, "text")
    (tmp_path / "link").symlink_to("d")
    monkeypatch.chdir(tmp_path)
    pattern = pattern.format(root=tmp_path)
    expected = sorted(set(filter(os.path.isfile, glob.glob(pattern, recursive=True))))
    assert finding.expand(pattern, False) == expected


def test_a_glob_reads_a_folder_that_is_named_like_a_file(tmp_path):
    write(tmp_path / "spark.json" / "part-0.json", '{"text": "a"}\n')
    assert texts(FileSource(f"{tmp_path}/*.json")) == ["a"]


def test_the_cache_files_beside_a_saved_data_set_are_not_its_rows(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "mapped"})
    assert len(list((tmp_path / "saved").glob("cache-*.arrow"))) == 1
    assert texts(FileSource(tmp_path / "saved")) == ["a", "b"]
