"""Which files of a repository a HubSource reads, and with which reader."""

import json

import pytest

from lm_datamodules import HubSource
from lm_datamodules.cli import main
from lm_datamodules.errors import ConfigError, SourceError
from tests.support.hub import card, hub_fixture, parquet, texts  # noqa: F401
from tests.support.reading import lines_run

pytestmark = pytest.mark.filterwarnings("error::lm_datamodules.LMDataWarning")

REPO = "owner/corpus"


def by_folder(version=""):
    names = [f"{language}/{split}" for language in ("de", "en") for split in ("train", "test")]
    return {f"data/{name}.parquet": parquet([{"text": name + version}]) for name in names}


def attached(cache, **settings):
    source = HubSource(REPO, **settings)
    source.attach(cache)
    return source


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"data_dir": "data/en"}, ["en/train"]),
        ({"data_dir": "./data/en/", "split": "test"}, ["en/test"]),
        ({"data_files": "data/*/test.parquet"}, ["de/test", "en/test"]),
        ({"data_files": ["data/en/train.parquet", "data/de/train*"]}, ["en/train", "de/train"]),
        ({"data_dir": "data/de", "data_files": ["*"]}, ["de/test", "de/train"]),
        ({"data_files": {"train": "data/en/train*", "b": ["data/de/test*"]}, "split": "b"}, ["de/test"]),
    ],
)
@pytest.mark.parametrize("readme", [{}, {"README.md": card({"default": {"train": "data/*/*"}})}])
def test_data_dir_and_data_files_choose_the_files(hub, settings, expected, readme):
    hub.push(REPO, by_folder() | readme)
    assert texts(HubSource(REPO, **settings)) == expected


def test_each_choice_has_its_own_key_and_all_share_the_pin(hub, cache):
    hub.push(REPO, by_folder())
    english, german = (
        attached(cache, data_dir="data/en", test_split="test"),
        attached(cache, data_dir="data/de"),
    )
    pin = english.pin()
    hub.push(REPO, by_folder(" later"))
    assert (texts(english), texts(german), texts(english.own_split("test"))) == (
        ["en/train"],
        ["de/train"],
        ["en/test"],
    )
    assert english.identity() != german.identity() and english.contents().isdisjoint(german.contents())
    assert english.describe() == f"{REPO}@{pin[:8]} (data/en/, train)"
    elsewhere = attached(cache / "empty", data_dir="data/en/")
    elsewhere.adopt(pin)
    assert (elsewhere.identity(), texts(elsewhere)) == (english.identity(), ["en/train"])


def test_naming_validation_files_leaves_the_training_key_alone(hub):
    hub.push(REPO, by_folder())
    both = HubSource(REPO, data_files={"train": ["data/en/*"], "dev": "data/de/*"}, val_split="dev")
    assert both.identity() == HubSource(REPO, data_files="data/en/*").identity()
    assert both.identity() != HubSource(REPO, data_files="data/de/*").identity()


@pytest.mark.parametrize("readme", [{}, {"README.md": b"---\nlicense: mit\n---\nTwo languages."}])
def test_folders_that_nobody_chose_are_refused_on_every_start(hub, cache, readme):
    hub.push(REPO, by_folder() | readme)
    with pytest.raises(SourceError, match=r"2 folders.*'data/de', 'data/en'.*data_dir.*list"):
        texts(attached(cache))
    with pytest.raises(SourceError, match="2 folders"):
        attached(cache).contents()
    assert texts(attached(cache, data_files=["data/*/train.parquet"])) == ["de/train", "en/train"]


@pytest.mark.parametrize("settings", [{}, {"data_dir": "data"}, {"data_files": "data/*"}])
def test_held_out_files_that_would_join_the_training_split_are_refused(hub, settings):
    hub.push(REPO, {f"data/{name}.parquet": parquet([{"text": name}]) for name in ("corpus", "heldout")})
    with pytest.raises(SourceError, match=r"several splits.*'heldout.parquet'.*data_files"):
        texts(HubSource(REPO, **settings))


def test_folders_that_the_card_chose_are_joined(hub):
    hub.push(REPO, by_folder() | {"README.md": card({"default": {"train": "data/*/train*"}})})
    assert texts(HubSource(REPO)) == ["de/train", "en/train"]


@pytest.mark.parametrize(
    "settings",
    [
        {"data_dir": "data/fr"},
        {"data_files": "data/fr/train.parquet"},
        {"data_files": "data/f*/*"},
        {"data_files": ["data/en/*", "data/fr/*"]},
        {"data_files": {"train": "data/en/*", "test": "data/fr/*"}},
    ],
)
def test_a_path_that_matches_nothing_says_what_is_there(hub, settings):
    hub.push(REPO, by_folder())
    with pytest.raises(SourceError, match=r"No file .* matches 'data/f.*'data' holds 'data/de', 'data/en'"):
        texts(HubSource(REPO, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_dir": "/data"}, "data_dir must be a folder"),
        ({"data_dir": 2023}, "data_dir must be a folder"),
        ({"data_files": "a/../../b"}, "top of the repository"),
        ({"data_files": ["https://me:secret@127.0.0.1/a.txt"]}, "'https://127.0.0.1/a.txt'.*FileSource"),
        ({"data_files": []}, "data_files must be"),
        ({"data_files": {}}, "data_files must be"),
        ({"data_files": "a/*", "val_split": "dev"}, "no files for the split 'dev', only for 'train'"),
    ],
)
def test_bad_paths_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        HubSource(REPO, **settings)


@pytest.mark.parametrize("files", ["en/*", "[en/*]", "{train: en/*}", "{train: [en/a.txt, en/b.txt]}"])
def test_every_form_of_data_files_works_in_yaml(hub, tmp_path, files):
    hub.push(REPO, dict.fromkeys(["data/en/a.txt", "data/en/b.txt", "data/de/a.txt"], b"a line\n" * 20))
    (tmp_path / "run.yaml").write_text(f"""
data:
  tokenizer: bytes
  stages:
    - name: a
      seq_len: 8
      batch_size: 2
      val_fraction: 0
      source:
        class_path: lm_datamodules.HubSource
        init_args: {{repo: {REPO}, data_dir: data, data_files: {files}}}
""")
    main(["prepare", "--config", str(tmp_path / "run.yaml")])
    assert set(+hub.sent) == {"data/en/a.txt", "data/en/b.txt"}


FORMATS = {
    "a.jsonl": (lambda: b'{"text": "007"}\n', {}),
    "a[1].parquet": (lambda: parquet([{"text": "007"}]), {}),
    "a.json": (lambda: b'{"rows": [{"text": "007"}]}', {"field": "rows"}),
    "a.csv": (lambda: b"007\n", {"column_names": ["text"]}),
    "a.txt": (lambda: b"007\n", {}),
}


def push_configs(hub, **names):
    configs = [
        {"config_name": config, "data_files": f"{config}/*", **FORMATS[name][1]}
        for config, name in names.items()
    ]
    files = {f"{config}/{name}": FORMATS[name][0]() for config, name in names.items()}
    hub.push(REPO, {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode(), **files})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a.jsonl", "a[1].parquet"),
        ("a[1].parquet", "a.json"),
        ("a[1].parquet", "a.csv"),
        ("a.txt", "a.jsonl"),
        ("a.csv", "a.txt"),
    ],
)
def test_each_config_is_read_in_its_own_format_with_its_own_options(hub, first, second):
    push_configs(hub, first=first, second=second)
    assert texts(HubSource(REPO, config="second")) == texts(HubSource(REPO, config="first")) == ["007"]


def test_a_wrong_reader_in_an_early_cache_is_corrected_only_when_text_is_read(hub, cache):
    push_configs(hub, first="a.jsonl", second="a[1].parquet")
    contents = attached(cache, config="second").contents()
    (path,) = cache.glob("inputs/hub-layout-*")
    splits = json.loads(path.read_text())["splits"]
    path.write_text(json.dumps({"format": "json", "options": {}, "splits": splits}))
    hub.requests.clear()
    assert (attached(cache, config="second").contents(), hub.requests) == (contents, [])
    assert texts(attached(cache, config="second")) == ["007"]


@pytest.mark.slow
def test_finding_the_layout_takes_work_in_proportion_to_the_files(hub):
    def lines(files):
        names = (f"data/{number}.jsonl" for number in range(files))
        hub.push(REPO, {"README.md": card({"default": {"train": "data/*"}}), **dict.fromkeys(names, b"{}")})
        pieces = []
        count = lines_run(lambda: pieces.extend(HubSource(REPO).pieces()))
        assert len(pieces) == files
        return count

    lines(1)  # The first call imports.
    few, more, most = lines(500), lines(1000), lines(2000)
    assert (most - more) / 1000 < 1.1 * (more - few) / 500


def test_overlapping_globs_read_a_file_once_and_formats_do_not_mix(hub, tmp_path):
    hub.push("owner/mixed", {"fr/a.parquet": parquet([{"text": "un"}]), "en/a.jsonl": b'{"text": "one"}\n'})

    def read(*files):
        source = HubSource("owner/mixed", data_files=list(files))
        source.attach(tmp_path / "cache")
        return texts(source)

    assert read("fr/*", "fr/a.parquet") == ["un"]
    with pytest.raises(SourceError, match="several formats: 'json', 'parquet'"):
        read("fr/*", "en/*")
