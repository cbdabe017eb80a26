"""Which columns are trained on."""

import csv
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from lm_datamodules import DatasetSource, FileSource, IterableSource
from lm_datamodules.errors import BadRecordError, FormatError, SourceError
from tests.support.chats import RECORDS, assistant, chatml, stage_of, trained, user
from tests.support.reading import skipped, texts, write

ASKED = chatml("user", "Q?", "assistant", "A.")


def records_of(name):
    return [json.loads(line) for line in (RECORDS / name).read_text().splitlines()]


def test_an_instruction_is_a_user_and_an_assistant_turn(train):
    got = train("alpaca.json", assistant_only=True)
    assert got[:3] == (chatml("user", "Translate.\n\nBonjour", "assistant", "Hello"), "Hello<|im_end|>", [])


def test_a_prompt_and_its_completion_get_no_template(train):
    assert train("prompt_completion.jsonl")[:3] == ("3 x 4 = 12<|eos|>", None, [])
    assert train("prompt_completion.jsonl", assistant_only=True).loss == " 12<|eos|>"


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Q?", "input": "", "output": "A."},
        {"Instruction": "Q?", "context": None, "Response": "A.", "category": "open qa and more"},
        {"question": "Q?", "answer": "A."},
        {"query": "Q?", "response": "A."},
        {"problem": "Q?", "solution": "A."},
        {"inputs": "Q?", "targets": "A."},
        {"prompt": "Q?", "chosen": "A.", "rejected": "Not this one."},
        {"prompt": [user("Q?")], "completion": [assistant("A.")]},
        {"prompt": "Q?", "chosen": [user("Q?"), assistant("A.")], "rejected": [user("Q?"), assistant("B.")]},
        {"chosen": [user("Q?"), assistant("A.")], "rejected": [user("Q?"), assistant("B.")]},
        {"dialogue": [user("Q?"), assistant("A.")], "id": 3},
        {"conversation": [{"human": "Q?", "assistant": "A."}]},
        {"conversations": [{"from": "Human", "value": "Q?"}, {"from": "GPT", "value": "A."}]},
        {"text": json.dumps([user("Q?"), assistant("A.")])},
        {"messages": [user([{"type": "input_text", "text": "Q?"}]), assistant(["A", {"text": "."}])]},
        {
            "contents": [
                {"role": "user", "parts": [{"text": "Q?"}]},
                {"role": "model", "parts": [{"text": "A."}]},
            ]
        },
        {"instruction": "Q?", "output": "A.", "text": "### Instruction: Q?\n### Response: A."},
    ],
    ids=lambda record: "-".join(record),
)
def test_usual_layouts_need_no_options(train, record):
    assert train([record], assistant_only=True)[:3] == (ASKED, "A.<|im_end|>", [])


def test_other_columns_are_named(train):
    record = {"frage": "Q?", "mehr": {"teile": ["x", "y"]}, "antwort": 12}
    with pytest.raises(BadRecordError, match=r"'frage'.*prompt_columns and answer_column"):
        train([record])
    got = train([record], prompt_columns=["frage", "mehr.teile.1"], answer_column="antwort")
    assert got[:3] == (chatml("user", "Q?\n\ny", "assistant", "12"), None, [])


def test_a_system_prompt_a_history_and_a_chosen_answer_are_used(train):
    record = {"system": "S", "history": [["q", "a"]], "instruction": "Q?", "output": "A."}
    assert train([record]).text == chatml("system", "S", "user", "q", "assistant", "a") + ASKED
    assert train("chosen.jsonl").text == chatml("user", "Name a moth.", "assistant", "The cinnabar.")
    got = train("system_and_tools.jsonl", None)
    assert got.text.startswith('system:\nBe brief.\n\n<tools>\n{"type": "function"')
    assert not got.warnings


def test_an_empty_answer_is_skipped_and_counted(train, caplog):
    assert skipped(FileSource(RECORDS / "null_answer.jsonl")) == ["empty answer"]
    records = [{"question": "Q?", "answer": answer} for answer in ("A.", " ", None)]
    assert train(records).text == ASKED
    assert "2 (empty answer)" in caplog.text


@pytest.mark.parametrize("name", ["mixed_content.jsonl", "tool_calls.jsonl", "weight.jsonl"])
def test_a_chat_has_the_same_tokens_in_any_container(train, tmp_path, name):
    records = records_of(name)
    dataset = datasets.Dataset.from_json(str(RECORDS / name), cache_dir=str(tmp_path / "datasets"))
    dataset.to_parquet(tmp_path / "chats.parquet")
    dataset.rename_column("messages", "talk").save_to_disk(tmp_path / "saved")
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        rows = [[json.dumps(value) for value in record.values()] for record in records]
        csv.writer(file).writerows([list(records[0]), *rows])
    sources = [
        FileSource(tmp_path / each, assistant_only=True) for each in ("chats.parquet", "saved", "chats.csv")
    ]
    sources += [
        DatasetSource(dataset, assistant_only=True),
        IterableSource(records, cache_key=name, assistant_only=True),
    ]
    expected = train(name, None, assistant_only=True)
    assert [train(source, None) for source in sources] == [expected] * 5


def test_the_nulls_that_arrow_adds_to_calls_are_not_trained_on(train, tmp_path):
    calls = [[{"function": {"name": "f", "arguments": {key: 1}}}] for key in "xy"]
    records = [{"messages": [user("Q?"), assistant(None, tool_calls=each)]} for each in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "calls.parquet")
    assert train(tmp_path / "calls.parquet", None) == train(records, None)


def test_rendered_text_is_parsed_or_stays_text_as_the_source_says(train):
    as_text, parsed = (train("rendered.jsonl", special_tokens=setting) for setting in ("text", "parse"))
    assert (270 in as_text.ids, as_text.warnings) == (False, [])
    assert (parsed.ids[:-1], parsed.warnings) == (train("plain_chat.jsonl").ids, [])
    assert not train([{"text": "About <|im_end|>."}, {"text": "One."}, {"text": "Two."}]).warnings


@pytest.mark.parametrize(
    ("source", "settings", "expected"),
    [
        ("plain_chat.jsonl", {}, True),
        ("plain_chat.jsonl", {"assistant_only": True}, True),
        ("prompt_completion.jsonl", {}, True),
        ("rendered.jsonl", {"special_tokens": "parse"}, True),
        ([{"text": str(n)} for n in range(200)] + [[user("Q?"), assistant("A.")]], {}, True),
        ([{"text": "<|bos|>A story.<|eos|>"}], {"special_tokens": "parse"}, False),
        ("nested.jsonl", {}, False),
    ],
)
def test_a_store_knows_whether_it_holds_chats(tmp_path, source, settings, expected):
    data = stage_of(tmp_path, source, **settings)
    trained(data)
    assert data.opened.splits["a"]["train"].store.manifest.has_chats == expected


def test_parsing_doubles_no_bos_or_eos_and_cuts_no_token(train):
    stage = {"add_bos": True}
    assert train([{"text": "<|bos|>a<|eos|>\n"}], stage=stage, special_tokens="parse").ids == [
        268,
        97,
        269,
        10,
    ]
    assert train([{"text": "a<|im_end|>" * 20_000}], special_tokens="parse").ids == [97, 271] * 20_000 + [269]


def test_dots_reach_nested_fields():
    path = RECORDS / "nested.jsonl"
    assert texts(FileSource(path, filters={"metadata.language": {"equals": "en"}})) == ["Goats eat hay."]
    assert texts(FileSource(path, text_column="metadata.language")) == ["en", "de"]
    with pytest.raises(BadRecordError, match=r"no field 'metadata.lang'.*'language'"):
        texts(FileSource(path, text_column="metadata.lang"))


def test_score_bands_tile():
    records = [{"text": str(score), "score": score} for score in (1, 2, 2.5, 3, 4)]
    bands = [{"below": 2}, {"at_least": 2, "below": 3}, {"at_least": 3, "at_most": 3}, {"above": 3}]
    found = [texts(IterableSource(records, cache_key="scores", filters={"score": band})) for band in bands]
    assert found == [["1"], ["2", "2.5"], ["3"], ["4"]]


def test_quotes_that_may_be_text_need_a_choice():
    path = RECORDS / "quotes.tsv"
    with pytest.raises(FormatError, match=r"lines 2 to 4.*quoting=True.*quoting=False"):
        texts(FileSource(path, on_error="skip"))
    assert texts(FileSource(path, quoting=False)) == ['"Wait, she said', "A middle row", 'The plank is 12"']
    assert len(texts(FileSource(path, quoting=True))) == 1


def test_a_table_with_no_header_takes_its_columns():
    path = RECORDS / "no_header.csv"
    with pytest.raises(FormatError, match=r"no header.*`columns`"):
        texts(FileSource(path))
    assert texts(FileSource(path, columns=["id", "text"])) == ["Goats eat hay.", "Geese eat grass."]


@pytest.mark.parametrize("name", ["page.warc.wet", "page.txt", "page"])
def test_a_web_archive_is_refused_by_name(tmp_path, name):
    with pytest.raises(SourceError, match="WARC"):
        texts(FileSource(write(tmp_path / name, (RECORDS / "page.warc.wet").read_bytes())))


@pytest.mark.filterwarnings("error")
def test_source_code_is_not_taken_for_splits(tmp_path):
    for name in ("train.py", "eval.py", "test.py"):
        write(tmp_path / name, f"print('{name}')\n")
    assert len(texts(FileSource(tmp_path / "*.py", format="text"))) == 3


@pytest.mark.parametrize(
    "record",
    [
        {"input": [user("Q?")], "ideal": ["A."]},
        {
            "input": {"messages": [user("Q?")]},
            "preferred_output": [assistant("A.")],
            "non_preferred_output": "x y z",
        },
        {"conversations": ["Q?", "A."]},
        {"messages": [user("Q?"), assistant("A.", finish_reason="stop")], "tools": "none"},
    ],
)
def test_more_layouts_need_no_options(train, record):
    assert train([record], assistant_only=True)[:3] == (ASKED, "A.<|im_end|>", [])


@pytest.mark.parametrize(
    "text", ['[{"input": "1 2", "output": "3"}]', json.dumps([user("Q?"), {"id": 1}]), '["a", "b"]']
)
def test_json_that_is_not_a_chat_stays_text(train, text):
    assert train([{"content": text}])[:3] == (text + "<|eos|>", None, [])


def test_an_instruction_may_be_about_a_chat(train):
    quoted = json.dumps([user("Hi"), assistant("Ho")])
    record = {"instruction": "Count.", "input": quoted, "output": quoted}
    assert train([record]).text == chatml("user", f"Count.\n\n{quoted}", "assistant", quoted)


def test_a_prompt_of_several_turns_is_kept_and_not_scored(train):
    prompt, answer = [user("a"), assistant("b"), user("on")], [assistant("c"), user("on"), assistant("d")]
    got = train([{"prompt": prompt, "chosen": answer}], assistant_only=True)
    assert got.text == train([prompt + answer]).text
    assert got.loss == "c<|im_end|>d<|im_end|>"


def test_a_missing_prompt_is_skipped_unless_it_is_a_completions(train, caplog):
    records = [{"instruction": None, "output": "A."}, {"prompt": "", "context": "", "completion": "Text."}]
    assert train(records).text == "Text.<|eos|>"
    assert "1 (empty prompt)" in caplog.text


def test_an_author_beside_a_text_gets_no_warning(train):
    records = [{"text": "Hi.", "user": name, "system": "linux"} for name in ("Goose Girl", {"name": "x"})]
    assert not train(records).warnings


def test_a_nested_chat_keeps_its_system_prompt(train):
    record = {"body": {"system": "S", "messages": [user("Q?"), assistant("A.")]}}
    assert train([record], text_column="body.messages").text == chatml("system", "S") + ASKED
    turns = [{"role": role, "parts": [{"text": text}]} for role, text in (("user", "Q?"), ("model", "A."))]
    gemini = {"systemInstruction": {"role": "user", "parts": [{"text": "S"}]}, "contents": turns}
    assert train([gemini]).text == chatml("system", "S") + ASKED


def test_answers_in_json_survive_datasets(train, tmp_path):
    answers = ['[{"text":"Oban","type":"LOC"}]', '{"text":"hello","lang":"en"}', "1.50"]
    records = [{"messages": [user([{"type": "text", "text": "Q?"}]), assistant(each)]} for each in answers]
    path = write(tmp_path / "in.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    saved = tmp_path / "out.parquet"
    datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "datasets")).to_parquet(saved)
    streamed = datasets.IterableDataset.from_parquet(str(saved), cache_dir=str(tmp_path / "datasets"))
    assert train(saved) == train(DatasetSource(streamed)) == train(records)
    assert '{"a": 1}' in train([[user("Q?"), assistant({"a": 1})]]).text
