"""Which columns are trained on, and that none is left out without a word."""

import csv
import json
import re

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from lm_datamodules import DatasetSource, FileSource, IterableSource
from lm_datamodules.errors import BadRecordError, FormatError, SourceError
from tests.support.chats import RECORDS, assistant, chatml, user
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


def test_columns_that_are_left_out_are_named_on_every_start(train):
    for _ in range(2):
        [warning] = train("text_and_output.jsonl").warnings
        assert "'instruction', 'output' is left out" in warning
    assert not train("text_and_output.jsonl", text_column="text").warnings
    [warning] = train([{"question": "Q?", "choices": ["A.", "B."], "answer": "A."}]).warnings
    assert "'choices'" in warning


def test_a_disliked_answer_gets_a_warning_unless_it_is_filtered(train):
    records = [{"messages": [user("Q?"), assistant(text)], "label": text == "A."} for text in ("A.", "B.")]
    assert "`label` is false" in train(records).warnings[0]
    assert train(records, filters={"label": {"equals": True}})[:3] == (ASKED, None, [])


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


def test_rendered_text_gets_a_hint_and_can_be_parsed(train):
    as_text, parsed = train("rendered.jsonl"), train("rendered.jsonl", special_tokens="parse")
    assert 'special_tokens="parse"' in as_text.warnings[0]
    assert 270 not in as_text.ids
    assert (parsed.ids[:-1], parsed.warnings) == (train("plain_chat.jsonl").ids, [])
    assert not train([{"text": "About <|im_end|>."}, {"text": "One."}, {"text": "Two."}]).warnings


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


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"context": [user("Q?")], "response1": "A."}, "no answer.*'response1'"),
        ({"question": "Q?", "A": "Moth", "B": "Wasp", "answer": "A"}, "'B' is left out"),
        ({"question": "Q?", "passage": "山羊吃干草而鹅吃青草和种子", "answer": "A."}, "'passage'"),
        ({"question": "Q?", "source_text": "Goats eat hay.", "answer": "A."}, "'source_text'"),
        ({"question": "Q?", "history": "Patient smokes", "answer": "A."}, "'history'"),
        ({"prompt": "Other?", "chosen": [user("Q?"), assistant("A.")]}, "'prompt'"),
        ({"messages": [user("Q?"), assistant("A.")], "tools": ["search"]}, "'tools' is left out"),
        ({"messages": [user("Q?"), assistant("A.")], "system": {"os": "linux"}}, "'system' is left out"),
        ({"messages": [user("Q?"), assistant("A.")], "kto_tag": False}, "`kto_tag` is false"),
        ({"messages": [user("Q?"), assistant("A.", reasoning_details=["Hm."])]}, "'reasoning_details'"),
        ({"messages": [user("Q?"), assistant("A.", train_detail=[{"train": False}])]}, "only part of"),
        ({"messages": [user('"Q?"'), assistant('"A.\\n"')]}, "quotes and escapes"),
        ({"text": str([user("Q?"), assistant("A.")])}, "printed list"),
    ],
)
def test_what_cannot_be_used_gets_a_warning(train, record, said):
    [warning] = train([record]).warnings
    assert re.search(said, warning)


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
