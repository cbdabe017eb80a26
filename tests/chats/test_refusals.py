"""Records that can't be read as they are meant: each is refused, and the setting that it names settles it."""

import ast
import re

import pyarrow
import pyarrow.parquet
import pytest

from lm_datamodules import FileSource
from lm_datamodules.errors import BadRecordError, SourceError
from tests.support.chats import RECORDS, assistant, chatml, user
from tests.support.processes import ROOT
from tests.support.reading import skipped

CHAT = [user("Q?"), assistant("A.")]
ASKED = chatml("user", "Q?", "assistant", "A.")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("choices.jsonl", "'choices' would be left out"),
        ("reply_column.jsonl", "no answer. If one of 'reply' holds it"),
        ("replies.jsonl", "'replies' would be left out"),
        ("trees.jsonl", "'replies' of message 1 would be left out"),
        ("printed_answers.csv", "'answers' holds a printed list or dict"),
        ("text_and_output.jsonl", "'instruction', 'output' would be left out"),
        ("squad_nested.json", "no text column"),
    ],
)
@pytest.mark.parametrize("assistant_only", [False, True])
def test_the_error_names_the_cause_and_shows_a_transform(train, name, said, assistant_only):
    said = f"({said}|this is plain text)" if assistant_only else said
    with pytest.raises(BadRecordError, match=rf"{name}, line \d: .*{said}.*`transform`.*def pairs\(record\)"):
        train(name, assistant_only=assistant_only)


def test_named_columns_read_what_was_refused(train):
    moth = chatml("user", "Name a moth.", "assistant", "The cinnabar.")
    assert train("reply_column.jsonl", answer_column="reply")[:3] == (moth, None, [])
    assert train("replies.jsonl", prompt_columns="text", answer_column="replies.0.text").text.startswith(moth)
    got = train("printed_answers.csv", answer_column="answers.text.0", assistant_only=True)
    assert got.loss == "nine<|im_end|>fish<|im_end|>"
    got = train("text_and_output.jsonl", prompt_columns=["instruction", "text"], answer_column="output")
    assert got.text == chatml("user", "Translate.\n\nBonjour", "assistant", "Hello")


@pytest.mark.parametrize(
    ("record", "lost", "text"),
    [
        ({"text": "Q?", "output": "A."}, "output", "Q?<|eos|>"),
        ({"text": "2+2", "answer": 4}, "answer", "2+2<|eos|>"),
        ({"Text": "Q?", "content": "More."}, "content", "Q?<|eos|>"),
        ({"question": "Q?", "A": "Moth", "B": "Wasp", "answer": "A."}, "B", ASKED),
        ({"question": "Q?", "options": [12, 14], "answer": "A."}, "options", ASKED),
        ({"question": "Q?", "answer_choices": ["A.", "B."], "answer": "A."}, "answer_choices", ASKED),
        ({"question": "Q?", "passage": "山羊吃干草而鹅吃青草和种子", "answer": "A."}, "passage", ASKED),
        ({"question": "Q?", "source_text": "Goats eat hay.", "answer": "A."}, "source_text", ASKED),
        ({"question": "Q?", "history": "Patient smokes", "answer": "A."}, "history", ASKED),
        ({"prompt": "Other?", "chosen": CHAT}, "prompt", ASKED),
        ({"messages": CHAT, "system": {"os": "linux"}}, "system", ASKED),
        ({"context": CHAT[:1], "gold": 4}, "gold", chatml("user", "Q?")),
        ({"messages": [*CHAT, user("On?")], "bot_reply": "No"}, "bot_reply", ASKED + chatml("user", "On?")),
        ({"messages": [user('"Q"'), assistant('"A"')]}, "quotes", chatml("user", '"Q"', "assistant", '"A"')),
    ],
)
def test_the_settings_in_the_error_leave_the_rest_out(train, record, lost, text):
    with pytest.raises(BadRecordError, match=lost) as caught:
        train([record])
    named = re.findall(r"(\w+_columns?)=(\[.*?\]|'.*?')", str(caught.value))
    assert train([record], **{name: ast.literal_eval(value) for name, value in named})[:3] == (text, None, [])


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": CHAT, "tools": ["search"]}, "'tools' isn't a JSON list"),
        ({"text": str(CHAT)}, "'text' holds a printed list"),
        ({"prompt": str(CHAT[:1]), "completion": "A."}, "'prompt' holds a printed list"),
        ({"prompt": "Q?", "chosen": str(CHAT[1:])}, "'chosen' holds a printed list"),
        ({"question": "Q?", "answer": "['A.' 'B.']"}, "printed list or dict"),
        ({"question": "Q?", "answers": "{'text': array(['A.'], dtype=object)}"}, "printed list or dict"),
        ({"question": "Q?", "answers": '["A.", "B."]'}, "printed list or dict"),
        ({"question": "Q?", "context": "[['Moths', ['They fly.']]]", "answer": "A."}, "printed list or dict"),
        ({"messages": [user("Q?"), assistant("A.", weight=0.5)]}, "weight 0.5"),
        ({"messages": [user("Q?"), assistant([{"text": "A", "weight": 2}, {"text": "."}])]}, "weight 2"),
        ({"messages": [user("Q?"), assistant("A.", tool_results=["14"])]}, "'tool_results' of message 2"),
        ({"messages": [user("Q?"), assistant("A.", train_detail=[{"train": False}])]}, "begin_offset"),
    ],
)
def test_what_would_be_trained_on_wrongly_is_a_bad_record(train, record, said):
    with pytest.raises(BadRecordError, match=said):
        train([record])


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "List them.", "input": "['b', 'a']", "output": "['a', 'b']"},
        {"question": "As JSON?", "answer": '{"a": 1}'},
        {"prompt": '"Hello"', "response": '"Bonjour"'},
        {"text": "A post.", "replies": "12", "reply": False, "user": "Goose Girl"},
        {"messages": [user("Q?"), assistant("A.", reasoning_effort="low", tool_name="none")]},
        {"messages": [*CHAT, user("Thanks.")], "country": "Wales"},
        {"messages": CHAT[:1], "id": "a1"},
    ],
)
def test_records_that_only_look_like_those_are_trained_on(train, record):
    got = train([record])
    assert got.ids
    assert not got.warnings


def test_reasoning_in_an_unknown_field_matters_only_if_reasoning_is_wanted(train):
    record = {"messages": [user("Q?"), assistant("A.", reasoning_details=["Hm."])]}
    assert train([record])[:3] == (ASKED, None, [])
    with pytest.raises(BadRecordError, match="'reasoning_details' of message 2"):
        train([record], include_reasoning=True)


def test_a_columnar_file_is_read_for_the_columns_that_would_be_lost(train, tmp_path):
    table = pyarrow.Table.from_pylist([{"messages": CHAT[:1], "gold": "A."}])
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    with pytest.raises(BadRecordError, match="If one of 'gold' holds it"):
        train(tmp_path / "chats.parquet")


def test_refused_records_can_be_skipped_and_counted():
    assert skipped(FileSource(RECORDS / "replies.jsonl", on_error="skip")) == ["text in other columns"] * 2


@pytest.mark.parametrize(
    "records",
    [
        [{"text": ASKED}],
        [{"prompt": "<|im_start|>user\nQ?<|im_end|>\n", "completion": "A."}],
        [{"text": "A story.<|eos|>"}, *({"text": str(n)} for n in range(9))],
        [{"text": "Q? <|im_end|> A."}] * 2 + [{"text": "A story."}],
    ],
)
def test_rendered_text_needs_a_choice(train, records):
    with pytest.raises(SourceError, match=r'such as <\|.*special_tokens="parse".*special_tokens="text"'):
        train(records)
    parsed, as_text = (train(records, special_tokens=setting) for setting in ("parse", "text"))
    assert len(parsed.ids) < len(as_text.ids)


def with_choices(record):
    question = "\n".join([record["question"], *record["choices"]])
    return {"question": question, "answer": record["choices"][record["answer"]]}


def first_reply(record):
    return {"question": record["prompt"]["text"], "answer": record["prompt"]["replies"][0]["text"]}


def test_a_transform_reads_what_was_refused(train):
    got = train("choices.jsonl", transform=with_choices)
    assert got.text == chatml("user", "Which is a bird?\nan otter\na heron\na moth", "assistant", "a heron")
    got = train("trees.jsonl", transform=first_reply, assistant_only=True)
    assert got.loss == "The cinnabar.<|im_end|>The heron.<|im_end|>"


def test_the_transform_in_the_docs_reads_squad(train):
    page, names = (ROOT / "docs" / "chats.md").read_text(), {}
    start = page.index("def questions(")
    exec(page[start : page.index("```", start)], names)
    got = train("squad_nested.json", transform=names["questions"])
    assert got.text == chatml("user", "When does it leave?\n\nThe ferry leaves at nine.", "assistant", "nine")
