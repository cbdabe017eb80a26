"""HubSource against a loopback Hub: layouts, pinning, traffic and failures."""

import json
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest

from lm_datamodules.documents import Document
from lm_datamodules.errors import ConfigError, SourceError, StoreError
from lm_datamodules.sources.hub import HubSource
from lm_datamodules.sources.hub import client as hub_client
from lm_datamodules.sources.hub import pieces as hub_pieces
from lm_datamodules.sources.hub import pins as hub_pins
from tests.support.hub import card, hub_fixture, parquet, texts  # noqa: F401


def rows(prefix, number, **columns):
    return [{"text": f"{prefix}{row}", **columns} for row in range(number)]


def repository(version="a"):
    return {
        "README.md": card({"default": {"train": "data/train-*", "validation": "data/validation-*"}}),
        "data/train-1.parquet": parquet(rows(f"{version}-second", 2)),
        "data/train-0.parquet": parquet(rows(f"{version}-first", 2)),
        "data/validation-0.parquet": parquet(rows(f"{version}-val", 3)),
    }


@pytest.fixture
def attached(tmp_path):
    def make(repo="owner/corpus", cache="cache", refresh=False, **settings):
        source = HubSource(repo, **settings)
        source.attach(tmp_path / cache, refresh)
        return source

    return make


def test_reads_a_split_in_file_order_one_piece_a_file(hub, attached):
    commit = hub.push("owner/corpus", repository())
    source = attached()
    assert texts(source) == ["a-first0", "a-first1", "a-second0", "a-second1"]
    reader = pickle.loads(pickle.dumps(source.readers()[1]))
    origin = f"hf://datasets/owner/corpus@{commit[:8]}/data/train-1.parquet"
    assert list(reader()) == list(reader()) == [Document(f"a-second{n}", origin, n + 1) for n in range(2)]
    assert source.describe() == f"owner/corpus@{commit[:8]} (train)"


def test_a_local_folder_of_the_same_name_is_not_read(hub, attached, tmp_path, monkeypatch):
    hub.push("owner/corpus", repository())
    (tmp_path / "owner/corpus").mkdir(parents=True)
    (tmp_path / "owner/corpus/train.txt").write_text("local\n")
    monkeypatch.chdir(tmp_path)
    assert texts(attached())[0] == "a-first0"


def test_own_splits_keep_the_column_and_filters_but_not_the_caps(hub, attached):
    records = [{"body": f"v{n}", "score": n} for n in range(6)]
    hub.push("owner/corpus", {"train.parquet": parquet(records), "test.parquet": parquet(records)})
    filters = {"score": {"at_least": 2}}
    source = attached(
        test_split="test", text_column="body", filters=filters, max_docs=1, fraction_range=(0.5, 1)
    )
    test = source.own_split("test")
    assert hub.requests == []
    assert (texts(source), texts(test)) == (["v3"], ["v2", "v3", "v4", "v5"])
    assert source.own_split("val") is None
    assert test.own_split("test") is None
    assert test.contents().isdisjoint(source.contents())


def test_identity_follows_the_data_and_contents_ignore_how_it_is_named(hub, attached):
    commit = hub.push("owner/corpus", repository())
    plain = attached()
    assert attached(revision=commit, val_split="validation").identity() == plain.identity()
    assert attached(split="validation").identity() != plain.identity()
    assert attached(config="default", max_docs=1).contents() == plain.contents()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repo": "wikitext"}, "with its owner"),
        ({"repo": "https://me:secret@127.0.0.1/datasets/a/b"}, "not 'https://127.0.0.1/"),
        ({"repo": "a/b", "split": "train[:10%]"}, "fraction_range"),
        ({"repo": "a/b", "val_split": "train"}, "trained on"),
        ({"repo": "a/b", "config": 2023}, "config must be a string"),
        ({"repo": "a/b", "revision": ""}, "revision must be a string"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        HubSource(**settings)


class TestPinning:
    def test_a_new_commit_is_ignored_until_refresh(self, hub, attached):
        hub.push("owner/corpus", repository("a"))
        running = attached()
        before = running.identity()
        hub.push("owner/corpus", repository("b"))
        assert attached().identity() == before
        assert texts(attached(split="validation"))[0] == "a-val0"
        assert attached(refresh=True).identity() != before
        assert texts(attached())[0] == "b-first0"
        assert texts(running)[0] == "a-first0"

    def test_each_revision_has_its_own_pin(self, hub, attached):
        hub.push("owner/corpus", repository("a"))
        hub.push("owner/corpus", repository("b"), ref="refs/convert/parquet")
        assert texts(attached())[0] == "a-first0"
        assert texts(attached(revision="refs/convert/parquet"))[0] == "b-first0"

    def test_an_own_split_stays_on_its_sources_commit_through_a_refresh(self, hub, attached, tmp_path):
        first = hub.push("owner/corpus", repository("a"))
        source = attached(val_split="validation", refresh=True)
        assert source.pin() == first
        hub.push("owner/corpus", repository("b"))
        val = source.own_split("val")
        val.attach(tmp_path / "cache", refresh=True)
        assert (texts(val)[0], source.pin()) == ("a-val0", first)

    def test_a_rank_with_its_own_cache_adopts_rank_zeros_commit(self, hub, attached, tmp_path):
        hub.push("owner/corpus", repository("a"))
        zero = attached()
        pin = json.loads(json.dumps(zero.pin()))
        hub.push("owner/corpus", repository("b"))
        other = attached(cache="other node", val_split="validation")
        val = other.own_split("val")
        assert texts(other)[0] == "b-first0"
        other.adopt(pin)
        other.attach(tmp_path / "other node")
        assert other.identity() == zero.identity()
        assert (texts(other)[0], texts(val)[0]) == ("a-first0", "a-val0")

    def test_concurrent_first_runs_agree_while_commits_arrive(self, hub, attached, monkeypatch, tmp_path):
        together, in_turn, versions = threading.Barrier(4), threading.Lock(), count()

        def resolve_after_a_push(repo, revision):
            with in_turn:
                hub.push(repo, {"train.txt": b"%d" % next(versions)})
                commit = hub_client.resolve_commit(repo, revision)
            together.wait(20)
            return commit

        monkeypatch.setattr(hub_pins, "resolve_commit", resolve_after_a_push)
        with ThreadPoolExecutor(4) as pool:
            pins = set(pool.map(lambda _: attached().pin(), range(4)))
        assert len(hub.repositories["owner/corpus"].commits) == 4
        assert pins == {attached().pin()}
        assert len(list((tmp_path / "cache/inputs").iterdir())) == 1

    def test_a_damaged_record_is_not_silently_replaced(self, hub, attached, tmp_path):
        commit = hub.push("owner/corpus", repository())
        attached().pin()
        next(tmp_path.glob("cache/inputs/*/pin.json")).write_text("{")
        with pytest.raises(StoreError, match=r"damaged.*--refresh"):
            attached().pin()
        assert attached(refresh=True).pin() == commit

    def test_a_commit_that_was_removed_upstream_says_to_refresh(self, hub, attached):
        old = hub.push("owner/corpus", repository("a"))
        attached().readers()
        hub.push("owner/corpus", repository("b"))
        del hub.repositories["owner/corpus"].commits[old]
        with pytest.raises(SourceError, match=f"no revision '{old}'.*--refresh"):
            texts(attached())

    def test_a_warm_cache_needs_neither_the_network_nor_datasets(self, hub, attached, tmp_path):
        commit = hub.push("owner/corpus", repository())
        attached(val_split="validation", fraction_range=(0, 0.5)).readers()
        hub.requests.clear()
        output = run(
            "source = HubSource('owner/corpus', val_split='validation', fraction_range=(0, 0.5))",
            f"source.attach({str(tmp_path / 'cache')!r})",
            "print(source.describe())",
            "for each in source, source.own_split('val'):",
            "    each.identity(), each.contents(), each.pin(), each.readers()",
            "print({'datasets', 'huggingface_hub', 'pyarrow'} & set(sys.modules))",
        )
        assert output == f"owner/corpus@{commit[:8]} (train)\nset()\n"
        assert hub.requests == []


def run(*lines):
    script = "\n".join(["import sys", "from lm_datamodules.sources.hub import HubSource", *lines])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def bulky_rows(number):
    return [
        {"text": f"{row} {os.urandom(500).hex()}", "html": os.urandom(2000).hex()} for row in range(number)
    ]


class TestTraffic:
    def test_stopping_early_downloads_one_row_group_of_one_column(self, hub, attached):
        file = parquet(bulky_rows(2000))
        hub.push("owner/corpus", {"train-0.parquet": file, "train-1.parquet": file})
        documents = attached().readers()[0]()
        assert len(list(islice(documents, 50))) == 50
        documents.close()
        assert len(file) > 10_000_000
        assert 100_000 < hub.sent["train-0.parquet"] < 200_000  # 100 texts and the footer
        assert hub.sent["train-1.parquet"] == 0

    def test_stopping_early_downloads_one_block_of_jsonl(self, hub, attached):
        hub.push("owner/corpus", {"train.jsonl": b'{"text": "%s"}\n' % (b"x" * 1000) * 20_000})
        assert len(texts(attached(max_docs=300))) == 300
        assert hub.sent["train.jsonl"] == hub_client.READ_AHEAD_BYTES

    def test_fraction_range_reads_only_footers_of_what_it_leaves_out(self, hub, attached):
        records = bulky_rows(1000)
        hub.push(
            "owner/corpus",
            {"train-0.parquet": parquet(records[:700]), "train-1.parquet": parquet(records[700:])},
        )
        assert texts(attached(fraction_range=(0.9, 1))) == [record["text"] for record in records[900:]]
        assert hub.sent["train-0.parquet"] < 70_000

    @pytest.mark.parametrize("piece_bytes", [300, 2000, 4000])
    def test_a_large_parquet_file_is_cut_into_pieces_that_tile(self, hub, attached, monkeypatch, piece_bytes):
        monkeypatch.setattr(hub_pieces, "PIECE_BYTES", piece_bytes)
        hub.push("owner/corpus", {"train.parquet": parquet(rows("t", 650))})
        readers = attached().readers()
        assert len(readers) > 1
        assert hub.sent["train.parquet"] == 0
        documents = [(document.content, document.line) for reader in readers for document in reader()]
        assert documents == [(f"t{row}", row + 1) for row in range(650)]
        assert texts(attached(fraction_range=(0.3, 0.7))) == [f"t{row}" for row in range(195, 455)]

    @pytest.mark.parametrize("ending", ["documents.close()", "pass"])
    def test_the_interpreter_exits_cleanly_after_half_a_file(self, hub, attached, tmp_path, ending):
        hub.push("owner/corpus", {"train.parquet": parquet(bulky_rows(500))})
        attached().readers()
        output = run(
            "source = HubSource('owner/corpus')",
            f"source.attach({str(tmp_path / 'cache')!r})",
            "documents = source.readers()[0]()",
            "print(next(documents).line)",
            ending,
        )
        assert output == "1\n"


class TestFailures:
    def test_gated(self, hub, attached, monkeypatch):
        hub.push("owner/corpus", repository(), gated=True)
        with pytest.raises(SourceError, match=r"gated\. Accept its terms at .*/owner/corpus.*hf auth login"):
            attached().readers()
        monkeypatch.setenv("HF_TOKEN", "hf_a_stranger")
        with pytest.raises(SourceError, match="your token has no access") as refusal:
            attached().readers()
        assert "hf_a_stranger" not in str(refusal.value)

    def test_a_token_opens_a_gated_data_set_and_is_kept_nowhere(self, hub, attached, monkeypatch, tmp_path):
        hub.push("owner/corpus", repository(), gated=True)
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        source = attached()
        assert len(texts(source)) == 4
        kept = [path.read_bytes() for path in (tmp_path / "cache").rglob("*.json")]
        assert len(kept) == 2
        assert hub.TOKEN.encode() not in b"".join([*kept, pickle.dumps(source.readers())])

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"repo": "owner/typo"}, "owner/typo doesn't exist, or is private.*HF_TOKEN"),
            ({"revision": "v9"}, "no revision 'v9'"),
            ({"config": "nl"}, "Set config to one.*'nl'.*'en', 'fr'"),
            ({}, "Set config to one.*'en', 'fr'"),
            ({"config": "en", "split": "dev"}, "no split 'dev'.*'train'"),
            ({"config": "en", "test_split": "test"}, "no split 'test'.*'train'"),
            (
                {"config": "en", "text_column": "body"},
                r"en/train\.parquet, line 1: no text column.*'text', 'url'",
            ),
        ],
    )
    def test_wrong_names_say_what_is_there(self, hub, attached, settings, message):
        configs = {name: {"train": f"{name}/*"} for name in ("en", "fr")}
        files = {f"{name}/train.parquet": parquet(rows(name, 2, url="u")) for name in configs}
        hub.push("owner/corpus", {"README.md": card(configs), **files})
        with pytest.raises(SourceError, match=message):
            texts(attached(**settings))

    def test_a_loading_script_is_not_run(self, hub, attached, tmp_path):
        hub.push("owner/corpus", {"corpus.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode()})
        with pytest.raises(SourceError, match="remote code is never run"):
            attached().readers()
        assert not (tmp_path / "ran").exists()

    def test_a_repository_without_data(self, hub, attached):
        hub.push("owner/corpus", {"README.md": b"Coming soon"})
        with pytest.raises(SourceError, match=r"owner/corpus can't be read.*data files"):
            attached().readers()

    @pytest.mark.parametrize("pinned", [False, True])
    def test_an_unreachable_hub_fails_in_seconds(self, hub, attached, pinned, monkeypatch):
        hub.push("owner/corpus", repository())
        if pinned:
            attached().pin()
        hub.stop()
        waits = []
        monkeypatch.setattr(time, "sleep", waits.append)
        with pytest.raises(SourceError, match=f"can't be reached at {hub.url}.*HF_ENDPOINT"):
            attached().readers()
        assert len(waits) == 1 and waits[0] <= 1
        assert attached().describe().startswith("owner/corpus@")

    def test_a_hub_that_never_answers_times_out(self, hub, attached, monkeypatch):
        monkeypatch.setattr(hub_client, "FIRST_CONTACT", (0, 0.2))
        hub.silent = True
        with pytest.raises(SourceError, match=r"can't be reached.*Timeout"):
            attached().identity()

    def test_offline_mode_with_a_cold_cache(self, hub, attached, monkeypatch):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(SourceError, match="HF_HUB_OFFLINE is set"):
            attached().identity()
        assert hub.requests == []

    @pytest.mark.parametrize("fault", ["drop", 503])
    def test_a_passing_fault_is_retried_with_nothing_lost(self, hub, attached, fault):
        hub.push("owner/corpus", {"train.parquet": parquet(rows("t", 300))})
        source = attached()
        faults = [None, None, fault]
        hub.fault = lambda path: faults.pop(0) if path == "train.parquet" and faults else None
        assert texts(source) == [f"t{row}" for row in range(300)]
        assert not faults

    @pytest.mark.parametrize("good_requests", [0, 2])
    def test_a_lasting_fault_is_an_error_not_a_shorter_corpus(
        self, hub, attached, monkeypatch, good_requests
    ):
        monkeypatch.setattr(hub_client, "DOWNLOAD", (0, 20.0))
        hub.push("owner/corpus", {"train.parquet": parquet(rows("t", 300))})
        (reader,) = attached().readers()
        requests = count()
        hub.fault = lambda path: None if next(requests) < good_requests else "drop"
        with pytest.raises(SourceError, match=r"^hf://\S+train\.parquet can't be reached.*run again"):
            list(reader())
        hub.fault = lambda path: None
        assert len(list(reader())) == 300

    def test_a_signed_download_url_is_not_shown(self, hub, attached):
        hub.push("owner/corpus", repository())
        hub.fault = lambda path: 410 if path.endswith(".parquet") else None
        with pytest.raises(SourceError, match="410") as failure:
            texts(attached())
        assert hub.SIGNATURE not in "".join(traceback.format_exception(failure.value))

    def test_a_mirror_that_ignores_ranges_is_refused(self, hub, attached):
        hub.push("owner/corpus", {"train.parquet": parquet(bulky_rows(100))})
        hub.fault = lambda path: "ignore range"
        with pytest.raises(SourceError, match="must honour HTTP Range"):
            texts(attached())


def test_a_subclass_can_change_what_is_read(hub):
    class Shouting(HubSource):
        def read(self, piece):
            return (row["text"].upper() for row in super().read(piece) if row["text"].endswith("1"))

    hub.push("owner/corpus", repository())
    assert texts(Shouting("owner/corpus")) == ["A-FIRST1", "A-SECOND1"]
    assert texts(Shouting("owner/corpus", fraction_range=(0.5, 1))) == ["A-SECOND1"]
