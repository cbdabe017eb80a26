"""Answers that are labelled as bad, and parts of messages that are marked as not for training."""

import pytest

from lm_datamodules import FileSource
from lm_datamodules.errors import BadRecordError
from tests.support.chats import RECORDS, assistant, chatml, user
from tests.support.reading import skipped


def parts(*texts):
    """Every second text, from the second on, is not for training."""
    return [{"type": "text", "text": text, "train": not n % 2} for n, text in enumerate(texts) if text]


def test_bad_answers_are_skipped_and_counted(train, caplog):
    assert train("kto.jsonl")[:3] == ("2+0=2<|eos|>2+2=4<|eos|>", None, [])
    assert "2 (answer labelled as bad)" in caplog.text
    assert "99" in train("kto.jsonl", filters={"label": {"one_of": [True, False]}}).text


@pytest.mark.parametrize(
    "bad",
    [
        {"prompt": "Q?", "completion": "Bad.", "label": 0},
        {"prompt": "Q?", "completion": "Bad.", "Label": "FALSE"},
        {"messages": [user("Q?"), assistant("Bad.")], "label": False},
        {"instruction": "Q?", "output": "Bad.", "kto_tag": 0.0},
    ],
)
def test_a_bad_answer_in_any_layout(train, bad):
    assert train([bad, {"text": "Good."}]).text == "Good.<|eos|>"


def test_a_label_in_words_is_refused_until_a_filter_settles_it(train):
    records = [{"prompt": "Q?", "response": f"A {label} one.", "label": label} for label in ("good", "bad")]
    with pytest.raises(BadRecordError, match=r"is 'bad'.*none_of: \[bad\]"):
        train(records)
    text = train(records, filters={"label": {"none_of": ["bad"]}}).text
    assert "good" in text and "bad" not in text


def test_a_label_that_may_be_a_class_needs_a_choice(train):
    records = [{"question": "Q?", "answer": answer, "label": n} for n, answer in enumerate("AB")]
    with pytest.raises(BadRecordError, match=r"\{label: \{above: 0\}\}.*\{label: \{at_least: 0\}\}"):
        train(records)
    assert train(records, filters={"label": {"above": 0}}).text.count("Q?") == 1
    assert train(records, filters={"label": {"at_least": 0}}).text.count("Q?") == 2


def test_a_label_that_is_the_answer_is_trained_on(train):
    got = train([{"question": "Q?", "label": False}], answer_column="label")
    assert got.text == chatml("user", "Q?", "assistant", "false")


def test_a_chat_with_an_empty_question_is_skipped_and_counted(train):
    assert skipped(FileSource(RECORDS / "null_question.jsonl")) == ["empty prompt"]
    later = [user("Q?"), assistant("A."), user(" "), assistant("B.")]
    no_system = [{"role": "system", "content": None}, *later[:2]]
    assert train([later, no_system]).text == chatml("user", "Q?", "assistant", "A.")


def test_a_marked_part_is_in_the_text_and_outside_the_loss(train):
    text = chatml("user", "3+1?", "assistant", "Five. Four.")
    assert train("marked_part.jsonl", assistant_only=True)[:3] == (text, "Four.<|im_end|>", [])
    assert train("marked_part.jsonl")[:3] == (text, text.replace("Five. ", ""), [])


@pytest.mark.parametrize(
    ("texts", "loss"),
    [
        (("One. ", "No. ", "Two."), "One. Two."),
        (("One.", " No.\n"), "One."),
        (("é<|eos|>", "日本<|im_end|>", "ü"), "é<|eos|>ü"),
        (("", "\n No.", "Yes."), "Yes."),
        # " the" is one token, and belongs to the part that has the word.
        (("", "No. ", "the end"), " the end"),
        (("Yes. ", "the end"), "Yes."),
        (("", "<think>\nHm.\n</think>\n\n", "Yes."), "Yes."),
        (("<think>\nOne.", "No.", "\n</think>\n\nYes.", "No."), "<think>\nOne.\n</think>\n\nYes."),
    ],
)
def test_the_mask_follows_the_parts(train, texts, loss):
    got = train([[user("Q?"), assistant(parts(*texts))] * 2], assistant_only=True)
    assert got.text == chatml("user", "Q?", "assistant", "".join(texts)) * 2
    assert got.loss == (loss + "<|im_end|>") * 2


def test_parts_are_found_after_reasoning_and_in_a_prompt(train):
    chat = [user(parts("Q", "x", "?")), assistant(parts("", "No.", "Yes."), reasoning="No.")]
    got = train([chat], include_reasoning=True)
    assert got.loss == chatml("user", "Q?", "assistant", "<|thinking|>No.<|/thinking|>Yes.")


@pytest.mark.parametrize("spans", [[(0, 2, False)], [(0, 2, False), (3, 6, True)], [(3, 6, True)]])
def test_offsets_mark_parts_too(train, spans):
    detail = [dict(zip(("begin_offset", "end_offset", "train"), span, strict=True)) for span in spans]
    chat = [user("Q?"), assistant("No.Yes.", train_detail=detail)]
    assert train([chat], assistant_only=True).loss == "Yes.<|im_end|>"


def test_a_part_that_cannot_be_found_or_masked_is_a_bad_record(train):
    escaping = "{% for m in messages %}{{ m.content | tojson }}<|eos|>{% endfor %}"
    with pytest.raises(BadRecordError, match="rewrites the text of message 2"):
        train([[user("Q?"), assistant(parts("a\n", "b"))]], escaping)
    call = {"type": "tool_use", "name": "tide", "train": False}
    with pytest.raises(BadRecordError, match="a call of message 2 is marked"):
        train([[user("Q?"), assistant([*parts("A."), call])]])
