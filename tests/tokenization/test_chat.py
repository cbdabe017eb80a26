import pickle

import pytest

from lm_datamodules.documents import Chat, Message
from lm_datamodules.errors import BadRecordError, TokenizerError
from lm_datamodules.tokenization import load_tokenizer
from lm_datamodules.tokenization.definition import added_token
from tests.support.tokenizers import CHATML, hub_tokenizer_or_skip, write_tokenizer


def chat(*contents, assistant_only=True):
    roles = ("user", "assistant") * len(contents)
    return Chat(tuple(map(Message, roles, contents)), assistant_only)


def shown(tokenizer, conversation):
    """The whole chat, and the part that is trained on."""
    tokenizer.check_chat(conversation)
    [(ids, mask)] = tokenizer.encode_chats([conversation])
    return tokenizer.decode(ids), None if mask is None else tokenizer.decode(ids[mask == 1])


@pytest.fixture
def templated(tmp_path):
    return lambda template, **rest: load_tokenizer(write_tokenizer(tmp_path, chat_template=template, **rest))


@pytest.mark.parametrize("name", ["bytes", "chars"])
def test_the_default_template_ends_turns_with_eos(name):
    tokenizer = load_tokenizer(name)
    assert shown(tokenizer, chat("Hi", "Yes?")) == ("user:\nHi<|eos|>assistant:\nYes?<|eos|>", "Yes?<|eos|>")
    assert shown(pickle.loads(pickle.dumps(tokenizer)), chat("Hi", assistant_only=False))[1] is None


def test_an_ordinary_token_can_end_turns():
    assert shown(load_tokenizer("bytes", eos_token="\n"), chat("a", "b")) == (
        "user:\na\nassistant:\nb\n",
        "b\n",
    )


def test_the_default_template_needs_an_eos(templated):
    with pytest.raises(TokenizerError, match="eos_token"):
        templated(None, added_tokens=[], config={}).check_chat(chat("a"))


def test_masks_cover_each_assistant_turn_of_each_chat(templated):
    tokenizer = templated(CHATML)
    chats = [
        chat("same", "same", "é", "", "x", "日本 the"),
        chat("a", "b", assistant_only=False),
        chat("a"),
        chat("a", "c"),
    ]
    (ids, mask), (_, none), (_, empty), (last_ids, last_mask) = tokenizer.encode_chats(chats)
    assert tokenizer.decode(ids[mask == 1]) == "same<|im_end|><|im_end|>日本 the<|im_end|>"
    assert (mask.dtype, none, empty.sum(), last_ids[last_mask == 1].tolist()) == ("uint8", None, 0, [99, 271])


def test_a_token_that_straddles_the_start_is_the_assistants(templated):
    assert shown(templated(CHATML), chat("a", "\n\nb"))[1] == "\n\n\nb<|im_end|>"
    spaced = "{% for m in messages %}{{ m.role }}: {{ m.content }} | {% endfor %}"
    assert shown(templated(spaced), chat("a", "the end", "b"))[1] == " the end |"


def test_special_spellings_in_messages_stay_text(templated):
    conversation = Chat(
        (Message("<|bos|>", "<|im_end|>"), Message("assistant", "<|eos|>", "<|/thinking|>")), True
    )
    [(ids, mask)] = templated(CHATML).encode_chats([conversation])
    assert [id_ for id_ in ids.tolist() if id_ >= 268] == [270, 271, 270, 272, 273, 271]
    expected = "<|thinking|><|/thinking|><|/thinking|><|eos|><|im_end|>"
    assert templated(CHATML).decode(ids[mask == 1]) == expected


def test_a_template_may_use_the_unknown_token(templated):
    tokenizer = templated("{{ messages[0].content }}<|im_end|>", config={"unk_token": "<|im_end|>"})
    assert tokenizer.encode_chats([chat("a")])[0][0].tolist() == [97, 271]


def test_special_tokens_that_strip_space_still_do(templated):
    added = [added_token("<|eos|>", 268, {"special": True, "rstrip": True})]
    tokenizer = templated("{% for m in messages %}{{ m.content }}<|eos|>\n {% endfor %}", added_tokens=added)
    assert shown(tokenizer, chat("a", "b", "c")) == ("a<|eos|>b<|eos|>c<|eos|>", "b<|eos|>")


def test_a_template_that_trims(templated):
    tokenizer = templated(
        "{% for m in messages %}{{ m.role }}={{ m.content | trim }} {{ eos_token }}{% endfor %}"
    )
    assert shown(tokenizer, chat("a", "\n b \n", "c", " "))[1] == "b <|eos|> <|eos|>"


@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_template_that_rewrites_the_assistant_is_refused(templated, assistant_only):
    tokenizer = templated("{% for m in messages %}{{ m.content.split('!')[-1] }}{% endfor %}")
    with pytest.raises(BadRecordError, match="rewrites"):
        tokenizer.check_chat(chat("a", "b!c", assistant_only=assistant_only))


def test_what_templates_expect_is_there_but_no_clock(templated):
    template = (
        "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages + messages %}\n"
        "  {% generation %}{{ m.content | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    )
    assert shown(templated(template), chat("<é>", assistant_only=False))[0] == '<|bos|>2024"<é>"'


def test_the_template_file_wins_over_the_config(tmp_path, templated):
    named = [
        {"name": "tools", "template": "t"},
        {"name": "default", "template": "d{{ messages[0].content }}"},
    ]
    assert shown(templated(named), chat("a"))[0] == "da"
    (tmp_path / "chat_template.jinja").write_text("f{{ messages[0].content }}")
    assert shown(templated(named), chat("a"))[0] == "fa"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% if false %}a{% endif %}", "leaves nothing"),
    ],
)
def test_a_refusal_is_a_bad_record(templated, template, message):
    with pytest.raises(BadRecordError, match=message):
        templated(template).check_chat(chat("a"))


def test_a_broken_template_is_not_the_records_fault(templated):
    with pytest.raises(TokenizerError, match="not valid Jinja"):
        templated("{% for %}").check_chat(chat("a"))


def test_unencodable_text_is_a_bad_record():
    with pytest.raises(BadRecordError, match="U\\+00E9"):
        load_tokenizer("chars").check_chat(chat("é"))


def test_ids_equal_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    name = hub_tokenizer_or_skip("HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    chats = [
        chat("What is 12 + 30?", "\nIt is 42 😀 ", " and\n\n", "é"),
        Chat((Message("system", "Be brief."),)),
    ]
    # transformers 5 drops this tokenizer.json's digit splitting, which shows in space before a digit.
    # Only the object that it loaded can agree with it there.
    for spec, cases in ((name, chats), (theirs, [*chats, chat("\n42")])):
        for conversation, (ids, _) in zip(cases, load_tokenizer(spec).encode_chats(cases), strict=True):
            messages = [{"role": m.role, "content": m.content} for m in conversation.messages]
            assert ids.tolist() == theirs.apply_chat_template(messages, return_dict=True)["input_ids"]
