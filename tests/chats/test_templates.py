"""Calls, reasoning, weights and stop tokens, under small templates with the traits of real ones."""

import json

import pytest

from lm_datamodules.errors import BadRecordError
from tests.support.chats import RECORDS, assistant, chatml, stage_of, trained, user

CALL = {"name": "tide", "arguments": {"port": "Oban"}}
CALLED = json.dumps(CALL) + "<|im_end|>"
THOUGHT = "<think>\nThree fours.\n</think>\n\n12.<|im_end|>"
# It lists tools, reads `thinking`, drops earlier reasoning, and marks its own targets if asked.
FULL = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n\\n' }}{% if m.role == 'assistant' %}OPEN"
    "{% if m.thinking and loop.last %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>"
    "{% endfor %}<|im_end|>CLOSE{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n\\n' }}{% endif %}"
)
UNTAGGED = FULL.replace("OPEN", "").replace("CLOSE", "")
TAGGED = FULL.replace("OPEN", "{% generation %}").replace("CLOSE", "{% endgeneration %}")


@pytest.mark.parametrize(
    "turns",
    [
        [
            assistant(None, tool_calls=[{"type": "function", "function": CALL}]),
            {"role": "tool", "content": "14"},
        ],
        [
            assistant("", function_call=CALL | {"arguments": '{"port": "Oban"}'}),
            {"role": "function", "content": 14},
        ],
        [assistant(None, tool_calls=json.dumps([CALL])), {"role": "ipython", "content": "14"}],
        [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "14"}],
        [
            assistant([{"type": "tool_use", "id": "c", "name": "tide", "input": CALL["arguments"]}]),
            user([{"type": "tool_result", "tool_use_id": "c", "content": "14"}]),
        ],
        [{"type": "function_call", **CALL}, {"type": "function_call_output", "output": "14"}],
        [
            {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": CALL["arguments"]}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": 14}}]},
        ],
    ],
)
def test_calls_are_in_the_loss_and_results_are_not(train, turns):
    got = train(
        [{"messages": [user("Q?"), *turns, assistant("A.")]}], "known_roles.jinja", assistant_only=True
    )
    assert got.text == chatml("user", "Q?", "assistant", json.dumps(CALL), "tool", "14", "assistant", "A.")
    assert (got.loss, got.warnings) == (CALLED + "A.<|im_end|>", [])


@pytest.mark.parametrize("name", ["tool_calls.jsonl", "function_call.jsonl"])
def test_the_default_template_renders_calls_and_others_say_that_they_cannot(train, name):
    got = train(name, None, assistant_only=True)
    assert got.loss.startswith('<tool_call>\n{"name": "tide"')
    assert ("14:10" in got.text, "14:10" in got.loss, got.warnings) == (True, False, [])
    assert "no format for tool calls" in train(name).warnings[0]


def test_tools_that_the_template_ignores_go_into_the_system_message(train):
    got = train("system_and_tools.jsonl")
    assert got.text.startswith('<|im_start|>system\nBe brief.\n\n<tools>\n{"type": "function"')
    assert "no format for `tools`" in got.warnings[0]
    no_system = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|eos|>{% endfor %}"
    with pytest.raises(BadRecordError, match="drops the chat's tools"):
        train([{"messages": [user("Q?"), assistant("A.")], "tools": [{"name": "tide"}]}], no_system)


def test_text_beside_a_call_is_dropped_only_as_earlier_reasoning(train):
    chat = [
        user("Q?"),
        assistant("Hm.", tool_calls=[CALL]),
        {"role": "tool", "content": "14"},
        assistant("A."),
    ]
    never = UNTAGGED.replace("{{ m.content }}{% for c", "{{ m.content if not m.tool_calls }}{% for c")
    with pytest.raises(
        BadRecordError, match=r"drops the text beside the tool call of message 2.*`transform`"
    ):
        train([chat], never)
    got = train([chat], never.replace("if not m.tool_calls", "if loop.last or not m.tool_calls"))
    assert ("Hm." in got.text, got.warnings) == (False, [])


def test_a_template_must_keep_the_last_reasoning(train):
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<|eos|>{% endfor %}"
    with pytest.raises(BadRecordError, match="drops the reasoning of message 2"):
        train("think.jsonl", template)
    followed = [user("a"), assistant("b", reasoning="r"), user("c")]
    assert not train([followed], UNTAGGED, include_reasoning=True).warnings


def test_a_template_may_rewrite_a_prompt(train):
    template = "{% for m in messages %}{{ m.content.replace('/short', '') | trim }}<|eos|>{% endfor %}"
    chat = [{"role": "system", "content": "Help. /short"}, user("Q?"), assistant("A.")]
    got = train([chat], template, assistant_only=True)
    assert got[:3] == ("Help.<|eos|>Q?<|eos|>A.<|eos|>", "A.<|eos|>", [])


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"weight": "0"}, {"train": False}, {"loss": False}, {"mask": True}, {"loss_scale": 0}],
)
def test_a_turn_that_is_not_for_training_is_outside_the_loss(train, mark):
    record = {"messages": [user("Legs?"), assistant("Six.", **mark), user("Sure?"), assistant("Eight.")]}
    assert train([record], assistant_only=True).loss == "Eight.<|im_end|>"
    whole = train([record])
    assert whole.loss == whole.text.replace("Six.<|im_end|>", "")


def test_a_weight_of_1_is_in_the_loss(train):
    assert train("weight.jsonl", assistant_only=True)[1:3] == ("Eight.<|im_end|>", [])


def test_every_message_reaches_the_output_or_the_record_is_bad(train):
    assert train("developer.jsonl", "known_roles.jinja").text.startswith(
        chatml("system", "Answer in French.")
    )
    assert train("developer.jsonl").text.startswith(chatml("developer", "Answer in French."))
    record = {"messages": [{"role": "narrator", "content": "Night."}, user("Q?"), assistant("A.")]}
    with pytest.raises(BadRecordError, match="drops message 1, whose role is 'narrator'"):
        train([record], "known_roles.jinja")


def test_a_template_that_takes_parts_gets_them(train):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content[0].text }}<|eos|>{% endfor %}"
    got = train("plain_chat.jsonl", template, assistant_only=True)
    assert got[:3] == ("user:Hello<|eos|>assistant:Hi.<|eos|>", "Hi.<|eos|>", [])


def test_reasoning_takes_the_templates_own_format(train):
    settings = {"assistant_only": True, "include_reasoning": True}
    assert train("reasoning.jsonl", "thinking.jinja", **settings)[1:3] == (THOUGHT, [])
    assert train("think.jsonl", "thinking.jinja", assistant_only=True)[1:3] == (THOUGHT, [])
    assert train("reasoning.jsonl", UNTAGGED, **settings).loss == "<think>Three fours.</think>12.<|im_end|>"
    assert train("reasoning.jsonl", **settings).loss == "<|thinking|>Three fours.<|/thinking|>12.<|im_end|>"


def test_reasoning_that_is_dropped_on_purpose_is_only_logged(train, caplog):
    caplog.set_level("INFO")
    record = {
        "messages": [user("a"), assistant("b", reasoning="r"), user("c"), assistant("d", reasoning="s")]
    }
    assert not train([record], UNTAGGED, include_reasoning=True).warnings
    assert "drops the reasoning of earlier turns" in caplog.text
    assert not train([record], UNTAGGED).warnings
    assert "set `include_reasoning`" in caplog.text


def test_whatever_ends_the_turn_is_in_the_loss_and_the_last_answer_always_ends(train):
    got = train(
        [[user("a"), assistant("b"), user("c"), assistant("d")]], "no_closer.jinja", assistant_only=True
    )
    assert got[1:3] == ("b<|im_start|>d<|eos|>", [])
    bare = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    got = train([[user("a"), assistant("b"), user("c"), assistant("d")]], bare)
    assert got.text == "user: a\nassistant: b\nuser: c\nassistant: d\n<|eos|>"
    assert "as a stop string" in got.warnings[0]
    two_closers = "{% for m in messages %}<|im_start|>{{ m.content }}<|END|><|im_end|>{% endfor %}"
    assert train("plain_chat.jsonl", two_closers, assistant_only=True)[1:3] == ("Hi.<|END|><|im_end|>", [])


def test_a_call_with_no_header_keeps_its_opening(train):
    template = UNTAGGED.replace(
        "<|im_start|>{{ m.role + '\\n\\n' }}",
        "{% if loop.first or loop.previtem.role != 'tool' %}<|im_start|>{{ m.role + '\\n\\n' }}{% endif %}",
    )
    caller = assistant("", tool_calls=[CALL])
    got = train(
        [[user("Q?"), caller, {"role": "tool", "content": "14"}, caller]], template, assistant_only=True
    )
    assert got.loss == '<call>tide{"port": "Oban"}</call><|im_end|>' * 2


def test_the_headers_white_space_is_not_in_the_loss(train):
    """A blank line is one token at the end of the header, and two before the answer."""
    assert train("plain_chat.jsonl", UNTAGGED, assistant_only=True).loss == "Hi.<|im_end|>"


@pytest.mark.parametrize("template", [UNTAGGED, TAGGED], ids=["untagged", "tagged"])
def test_ids_and_masks_equal_those_of_transformers(tmp_path, template):
    transformers = pytest.importorskip("transformers")
    with_tools = json.loads((RECORDS / "tool_calls.jsonl").read_text())
    with_tools["messages"][1]["content"] = ""
    thinking = [user("a"), assistant("b", thinking="r"), user("the end"), assistant("é and", thinking="s")]
    for record in ({"messages": [user("Q?"), assistant("A.")]}, with_tools, {"messages": thinking}):
        data = stage_of(tmp_path, [record], template, assistant_only=True, include_reasoning=True)
        ids, stream = trained(data).ids, data.opened.splits["a"]["train"].stream
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(
            data.tokenizer.name
        ).apply_chat_template(
            record["messages"], record.get("tools"), chat_template=TAGGED, return_assistant_tokens_mask=True
        )
        assert ids == theirs["input_ids"]
        assert stream.read_mask(0, stream.tokens).tolist() == theirs["assistant_masks"]


def test_an_answer_that_calls_an_offered_tool_is_a_call(train):
    record = {"query": "Q?", "answers": json.dumps([CALL]), "tools": json.dumps([{"name": "tide"}])}
    assert (
        train([record], UNTAGGED, assistant_only=True).loss == '<call>tide{"port": "Oban"}</call><|im_end|>'
    )


def test_a_results_tags_are_not_doubled(train):
    tagged = "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
    chat = [user("a"), assistant("b"), {"role": "tool", "content": "<tool_response>\n14\n</tool_response>"}]
    got = train([chat], "{% for m in messages %}" + tagged + "<|eos|>{% endfor %}")
    assert got.text.endswith("<|eos|><tool_response>14</tool_response><|eos|>")
