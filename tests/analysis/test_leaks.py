"""`plan --leaks`, with planted copies and with none, against a search that is written out plainly here."""

import json
import random
import re
import tracemalloc
import warnings

import numpy as np
import pytest

from lm_datamodules import Corpus, CurriculumDataModule, LMDataWarning, StageDataModule, plan
from lm_datamodules.analysis.leaks.search import find_leaks
from lm_datamodules.cli import main
from tests.support.data import EOS, stage, write_jsonl
from tests.support.prose import edited, prose
from tests.support.tokenizers import write_tokenizer


def runs_of(text):
    words = re.findall(r"[^\W_]+", text.lower())
    return [tuple(words[start : start + 13]) for start in range(len(words) - 12)]


HELD_OUT = [*prose(19, "held out"), "too short to have a run"]
CLEAN = prose(60, "training")
PLANTED = [
    *CLEAN[:30],
    edited(HELD_OUT[0], 40),
    f"As she wrote: \N{LEFT DOUBLE QUOTATION MARK}{HELD_OUT[1]}\N{RIGHT DOUBLE QUOTATION MARK} (page 3)",
    HELD_OUT[2].upper().replace(" ", ",\n"),
    edited(HELD_OUT[3], 15),
    " ".join(HELD_OUT[4].split()[:25]),
    *CLEAN[30:],
]


def with_byte_fallback(folder):
    vocabulary = ["▁", *"kalomi", "ka", "▁ka", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {token: id_ for id_, token in enumerate(vocabulary)}
    model = {"type": "BPE", "vocab": ids, "merges": ["k a", "▁ ka"], "byte_fallback": True}
    space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    return write_tokenizer(
        folder,
        config={},
        added_tokens=[],
        model=model,
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": True},
        decoder={"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}, {"type": "Fuse"}]},
    )


def planned(tmp_path, texts, held_out=HELD_OUT, **settings):
    source, val_source = write_jsonl(tmp_path / "a.jsonl", texts), write_jsonl(tmp_path / "v.jsonl", held_out)
    with warnings.catch_warnings(action="ignore", category=LMDataWarning):
        return plan(stage(source=source, val_source=val_source, epochs=1, **settings), leaks=True)


@pytest.mark.parametrize("block", [2**16, 37])
@pytest.mark.parametrize("kind", ["bytes", "byte-level", "byte fallback"])
def test_edited_quoted_and_rewrapped_copies_are_found(tmp_path, monkeypatch, kind, block):
    monkeypatch.setattr("lm_datamodules.cleaning.ngrams._BLOCK_TOKENS", block)
    settings = {
        "bytes": {},
        "byte-level": {"tokenizer": write_tokenizer(tmp_path / "tokenizer"), "add_bos": True},
        "byte fallback": {"tokenizer": with_byte_fallback(tmp_path / "other"), "add_eos": False},
    }
    result = planned(tmp_path, PLANTED, **settings[kind])
    (leak,), trained = result.leaks, set(runs_of(" ".join(PLANTED)))
    found = [[run in trained for run in runs_of(text)] for text in HELD_OUT]
    assert [2 * sum(each) > len(each) for each in found] == [True] * 3 + [False] * 17
    assert (leak.documents, leak.out_of, leak.share, leak.too_short) == (3, 20, 0.15, 1)
    assert (leak.runs, leak.runs_found) == (sum(map(len, found)), sum(map(sum, found)))
    assert result.overlaps == []
    worst = max(range(3), key=lambda number: sum(found[number]))
    example = leak.example
    assert (example.held_out.file, example.held_out.line) == (str(tmp_path / "v.jsonl"), worst + 1)
    assert (example.trained.file, example.trained.line) == (str(tmp_path / "a.jsonl"), worst + 31)
    assert (example.runs, example.runs_found) == (len(found[worst]), sum(found[worst]))
    assert example.text[:40] in HELD_OUT[worst]


def test_with_no_copy_nothing_is_found(tmp_path):
    result = planned(tmp_path, CLEAN)
    assert [(each.documents, each.runs_found, each.example) for each in result.leaks] == [(0, 0, None)]
    assert "Leak:" not in str(result)


def test_half_of_the_runs_is_not_over_half(tmp_path):
    (text,) = prose(1, 0, words=(32, 32))
    for words, leaked in ((22, 0), (23, 1)):
        (leak,) = planned(tmp_path, [*CLEAN, " ".join(text.split()[:words])], [text]).leaks
        assert (leak.runs, leak.runs_found, leak.documents) == (20, words - 12, leaked)


def test_a_copy_is_found_across_training_documents_and_in_unspaced_scripts(tmp_path):
    chinese = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x5000), k=60)))
    copies = [*HELD_OUT[0].split(), f"abc{chinese[:30]}。{chinese[30:]}def"]
    (leak,) = planned(tmp_path, CLEAN + copies, [HELD_OUT[0], chinese, HELD_OUT[1]]).leaks
    assert (leak.documents, leak.runs_found) == (2, len(runs_of(HELD_OUT[0])) + 48)


def test_sets_and_training_text_with_no_run_or_no_word(tmp_path):
    assert planned(tmp_path, CLEAN, ["short", "..."]).leaks[0].too_short == 2
    assert planned(tmp_path, ["- " * 50_000, "x" * 200_000, HELD_OUT[0] + "."]).leaks[0].documents == 1
    assert plan(stage(source=str(tmp_path / "v.jsonl"), val_fraction=0), leaks=True).leaks == []


def test_every_set_meets_every_corpus_as_far_as_it_is_trained_on(tmp_path):
    planted, held_out = (
        write_jsonl(tmp_path / "a.jsonl", PLANTED),
        write_jsonl(tmp_path / "v.jsonl", HELD_OUT),
    )
    ids = np.array([token for text in PLANTED for token in [*text.encode(), EOS]], np.uint16)
    np.save(tmp_path / "a.npy", ids)
    corpora = [
        Corpus(name="exam", val_source=held_out, test_source=write_jsonl(tmp_path / "t.jsonl", HELD_OUT[2:])),
        Corpus(name="start", source=planted, max_tokens=5000, val_fraction=0),
        Corpus(name="ids", source=str(tmp_path / "a.npy"), val_fraction=0),
        Corpus(name="unused", source=planted, val_fraction=0),
    ]
    train = StageDataModule(
        name="s", mix={"start": 1, "ids": 1}, tokens_per_epoch=640, seq_len=16, batch_size=1
    )
    with pytest.warns(LMDataWarning, match=r"3 of the 20 validation documents of 'exam' \(15%\) .* of 'ids'"):
        leaks = plan(
            CurriculumDataModule(stages=[train], corpora=corpora, tokenizer="bytes"), leaks=True
        ).leaks
    assert [(each.split, each.trained_in, each.documents) for each in leaks] == [
        ("val", "start", 0),
        ("val", "ids", 3),
        ("test", "start", 0),
        ("test", "ids", 1),
    ]
    place = leaks[-1].example.trained
    assert place.file is None
    assert bytes(ids[place.token :][:40].tolist()) == PLANTED[32].encode()[:40]


def test_memory_does_not_grow_with_the_training_text(tmp_path):
    def peak(copies):
        texts = [f"{copy} {text}" for copy in range(copies) for text in PLANTED]
        source = write_jsonl(tmp_path / f"{copies}.jsonl", texts)
        data = stage(source=source, val_source=write_jsonl(tmp_path / "v.jsonl", HELD_OUT))
        tracemalloc.start()
        try:
            assert find_leaks(data.state.plan)[0].documents == 3
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4) + 200_000 > peak(100)


def test_the_command_prints_a_table_or_json_and_keeps_text_as_text(tmp_path, capsys):
    held_out = [HELD_OUT[0].replace(" ", " \x1b[31m ", 1), *HELD_OUT[5:]]
    write_jsonl(tmp_path / "a.jsonl", [*CLEAN, held_out[0] + " more"])
    write_jsonl(tmp_path / "v.jsonl", held_out)
    one = {"source": str(tmp_path / "a.jsonl"), "val_source": str(tmp_path / "v.jsonl")}
    config = {"tokenizer": "bytes", "stages": [{"name": "a", "seq_len": 16, "batch_size": 2, **one}]}
    (tmp_path / "run.yaml").write_text(json.dumps({"data": config}))
    command = ["plan", "--config", str(tmp_path / "run.yaml"), "--devices", "1"]
    with pytest.warns(LMDataWarning, match="13-word runs"):
        main([*command, "--leaks"])
        text = capsys.readouterr().out
        main([*command, "--leaks", "--json"])
    assert re.search(r"a \(validation\) +a +16 +1 +1 +6.25%", text)
    assert "a.jsonl, in the document at line 61" in text
    assert "\x1b" not in text
    assert "\x1b" in json.loads(capsys.readouterr().out)["leaks"][0]["example"]["text"]
    main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["leaks"] is None
