import json

import numpy as np
import pytest

from lm_datamodules.documents import Chat, Message
from lm_datamodules.errors import BadRecordError, ConfigError
from lm_datamodules.sources import FileSource, Source
from tests.support.reading import items, skipped, texts, write


class Rows(Source):
    def __init__(self, *pieces, **settings):
        super().__init__(**settings)
        self.data = pieces
        self.reads = 0

    def fingerprint(self):
        return repr(self.data)

    def pieces(self):
        return range(len(self.data))

    def read(self, piece):
        self.reads += 1
        return self.data[piece]


class Minimal(Source):
    def __init__(self):
        pass

    def fingerprint(self):
        return "v1"

    def read(self, piece):
        yield from ("a", {"TEXT": "b"})


def test_a_subclass_needs_two_methods_and_no_super_init(tmp_path):
    source = Minimal()
    source.attach(tmp_path)
    assert source.identity() == {"data": "v1", "class": "Minimal", "code": Minimal().identity()["code"]}
    assert source.contents() == Minimal().contents()
    assert items(source) == [("a", "Minimal", 1), ("b", "Minimal", 2)]


def test_a_read_that_returns_one_string_is_not_read_as_characters():
    with pytest.raises(ConfigError, match="must yield"):
        texts(Rows("abc"))


def test_identity_holds_each_setting_once_spelled_one_way():
    first = Rows([], filters={"n": {"at_least": 3.0, "one_of": [4, 3]}}, max_docs=2, fraction_range=(0, 1))
    second = Rows([], filters={"n": {"one_of": (3, 4.0), "at_least": 3}}, max_docs=2)
    assert json.dumps(first.identity(), sort_keys=True) == json.dumps(second.identity(), sort_keys=True)
    assert set(first.identity()) == {"data", "class", "code", "filters", "max_docs"}


def test_the_text_column_is_found_or_named():
    rows = [{"content": "a", "Text": "a text"}, {"messages": None, "content": "b"}]
    assert texts(Rows(rows)) == ["a text", "b"]
    assert texts(Rows(rows, text_column="CONTENT")) == ["a", "b"]


def test_empty_text_is_skipped_and_counted():
    assert skipped(Rows(["", " \n", None, {"text": None}, {"messages": []}, "a"])) == ["empty"] * 5


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"id": 1, "body": "a"}, "no text column.*'id', 'body'"),
        ({"text": {"a": 1}}, "dict"),
        ({"text": 12}, "int"),
        ({"text": ["a", "b"]}, "item 1"),
        ({"messages": "[{'role': 'user'}]"}, "printed list"),
        ({"messages": [{"role": "user"}]}, "message 1 needs"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "other than text"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "tool calls"),
    ],
)
def test_a_record_without_text_is_never_printed_into_one(record, cause):
    with pytest.raises(BadRecordError, match=f"line 2: .*{cause}"):
        texts(Rows(["fine", record]))
    lenient = Rows([record, "fine"], on_error="skip")
    assert (texts(lenient), len(skipped(lenient))) == (["fine"], 1)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"score": {"at_least": 3}}, "bc"),
        ({"score": {"at_least": 3, "at_most": 9}}, "b"),
        ({"score": {"equals": 3}}, "b"),
        ({"lang": {"one_of": ["en", "de"]}, "score": {"at_most": 2.5}}, "a"),
        ({"lang": {"contains_any": ["gb", "DE"]}}, "bc"),
        ({"ok": {"equals": True}}, "ad"),
    ],
)
def test_filters_agree_on_typed_records_and_on_csv(tmp_path, filters, expected):
    rows = [
        {"text": "a", "score": 2.5, "lang": "en", "ok": True},
        {"text": "b", "score": 3.0, "lang": "en-GB", "ok": False},
        {"text": "c", "score": 10, "lang": "de", "ok": False},
        {"text": "d", "score": None, "lang": "fr", "ok": True},
    ]
    lines = [rows[0], *(row.values() for row in rows)]
    table = "\n".join(",".join("" if cell is None else str(cell) for cell in line) for line in lines)
    assert [item.content for item in items(Rows(rows, filters=filters))] == list(expected)
    assert texts(FileSource(write(tmp_path / "a.csv", table), filters=filters)) == list(expected)


def test_a_filter_that_cannot_be_applied_is_an_error():
    with pytest.raises(BadRecordError, match=r"no column 'score'.*'text', 'n'"):
        texts(Rows([{"text": "a", "n": 1}], filters={"score": {"at_least": 1}}))
    with pytest.raises(BadRecordError, match="3,5"):
        texts(Rows([{"text": "a", "n": "3,5"}], filters={"n": {"at_least": 1}}))


def test_explain_empty_lists_columns_and_filtered_values():
    source = Rows([{"text": "a", "lang": "en"}], filters={"lang": {"equals": "EN"}})
    assert "1 filtered out. The columns are 'text', 'lang'" in source.explain_empty()
    assert "values of 'lang' are 'en'" in source.explain_empty()


def test_ranges_tile_and_count_records_before_filtering():
    numbers = [str(n) for n in range(100)]
    pieces = numbers[:7], [], numbers[7:60], numbers[60:]
    parts = [texts(Rows(*pieces, fraction_range=pair)) for pair in [(0, 0.29), (0.29, 0.6), (0.6, 1)]]
    assert parts == [numbers[:29], numbers[29:60], numbers[60:]]
    fives = Rows(*pieces, fraction_range=(0.9, 1), filters={"text": {"contains_any": ["5"]}})
    assert texts(fives) == ["95"]


def test_counts_are_remembered(tmp_path):
    reads = []
    for _ in range(2):
        source = Rows(["a", "b"], fraction_range=(0.5, 1))
        source.attach(tmp_path)
        source.readers()
        reads.append(source.reads)
    assert reads == [1, 0]


def test_max_docs_counts_documents_and_reads_no_further():
    source = Rows(["a", ""], ["b", 5], max_docs=2)
    assert len(source.readers()) == 1
    assert texts(source) == ["a", "b"]


def test_both_chat_layouts_give_the_same_chat():
    modern = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Yo", "reasoning": "Hm"},
    ]
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
    records = [{"messages": modern}, {"Conversations": sharegpt}, modern, {"messages": json.dumps(modern)}]
    assert texts(Rows(records)) == [Chat((Message("user", "Hi"), Message("assistant", "Yo")))] * 4
    assert texts(Rows([modern], include_reasoning=True, assistant_only=True)) == [
        Chat((Message("user", "Hi"), Message("assistant", "Yo", "Hm")), assistant_only=True)
    ]


def test_assistant_only_refuses_plain_text():
    with pytest.raises(BadRecordError, match="plain text"):
        texts(Rows(["a"], assistant_only=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"filters": {"a": 3}},
        {"filters": {"a": {"over": 3}}},
        {"filters": {"a": {"above": 2, "at_most": 2}}},
        {"filters": {"a": {"one_of": "en"}}},
        {"filters": {"a": {"at_least": "many"}}},
        {"filters": {"a": {"at_least": 2, "at_most": 1}}},
        {"fraction_range": (0.5, 0.5)},
        {"fraction_range": 0.5},
        {"max_docs": 0},
        {"on_error": "ignore"},
        {"split": "train"},
        {"split": "lines", "separator": "x"},
        {"split": "lines", "format": "jsonl"},
        {"format": "xml"},
        {"encoding": "klingon"},
    ],
)
def test_bad_settings_are_refused_at_construction(settings):
    with pytest.raises(ConfigError):
        FileSource("absent.txt", **settings)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_of_messages_is_one_chat(tmp_path, indent):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    path = write(tmp_path / "chat.json", json.dumps(turns, indent=indent))
    assert texts(FileSource(path)) == [Chat((Message("user", "a"), Message("assistant", "b")))]
    assert texts(FileSource(path, text_column="content")) == ["a", "b"]
    write(path, path.read_bytes().replace(b'"b"', b'"\xff"'))
    assert skipped(FileSource(path, on_error="skip")) == ["bad UTF-8"]


@pytest.mark.parametrize("columns", [{"role": "plumber"}, {"role": "user", "thread": 1}])
def test_a_table_with_a_role_column_is_no_chat(tmp_path, columns):
    path = write(tmp_path / "table.json", json.dumps([columns | {"content": text} for text in "ab"]))
    assert texts(FileSource(path)) == ["a", "b"]


def test_a_chat_with_nothing_for_the_loss_is_skipped_and_counted():
    chats = [[{"role": "user", "content": "a"}, {"role": role, "content": "b"}] for role in ("AI", "tutor")]
    source = Rows(chats, assistant_only=True)
    assert [chat.messages[1].role for chat in texts(source)] == ["assistant"]
    assert skipped(source) == ["no assistant turn"]
    assert len(texts(Rows(chats))) == 2


@pytest.mark.parametrize(
    ("condition", "expected"),
    [({"at_least": 0.7}, "cd"), ({"at_most": 0.1}, "a"), ({"equals": 0.7}, "c"), ({"one_of": [0.1]}, "a")],
)
def test_a_float32_meets_the_number_that_it_was_written_as(condition, expected):
    scores = np.array([0.1, 0.6999999, 0.7, 0.9], np.float32).tolist()
    rows = [{"text": text, "score": score} for text, score in zip("abcd", scores, strict=True)]
    assert texts(Rows(rows, filters={"score": condition})) == list(expected)
