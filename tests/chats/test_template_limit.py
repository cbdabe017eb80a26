"""A template that loops or writes without end is stopped, and a sound one is not."""

import pytest

from lm_datamodules.errors import BadRecordError, TokenizerError
from lm_datamodules.tokenization.jinja import compile_template
from lm_datamodules.tokenization.sandbox import render
from tests.support.chats import assistant, user

RECORD = {"messages": [user("Q?"), assistant("A.")]}
LOOP = "{% for i in range(99999) %}BODY{% endfor %}"


def looping(body):
    return LOOP.replace("BODY", body)


def growing(start, step):
    return f"{{% set ns = namespace(x={start}) %}}" + looping(f"{{% set ns.x = {step} %}}")


ENDLESS = {
    "nested loops": looping(looping("")),
    "a loop that filters out all": looping("{% for j in range(99999) if j < 0 %}{% endfor %}"),
    "a recursive loop": (
        "{% set r = range(99999) %}"
        "{% for i in r recursive %}{% if loop.depth < 2 %}{{ loop(r) }}{% endif %}{% endfor %}"
    ),
    "macros": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "repeated text": "{{ 'a' * 10**10 }}",
    "a repeated list": "{{ 10000000000 * [1] }}",
    "a power": "{{ 9 ** (9 ** 12) }}",
    "squaring": growing(3, "ns.x * ns.x"),
    "doubling with +": growing("'a'", "ns.x + ns.x + ''"),
    "doubling with ~": growing("'a'", "ns.x ~ ns.x"),
    "doubling a list": growing("[1]", "ns.x + ns.x"),
    "doubling with a filter": growing("'a'", "[ns.x, ns.x] | join"),
    "doubling with a method": growing("'a'", "''.join([ns.x, ns.x])"),
    "doubling in a block": "{% set ns = namespace(x='a') %}"
    + looping("{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}"),
    "appending": growing("''", "ns.x + 'more text'"),
    "replacing": growing("'aa'", "ns.x.replace('a', ns.x)"),
    "replacing with a filter": growing("'aa'", "ns.x | replace('a', ns.x)"),
    "padding": "{{ 'a'.ljust(100000000000) }}",
    "padding a constant": "{{ 'a' | center(100000000000) }}",
    "writing": "{% set x = 'a' * 1000000 %}" + looping("{{ x }}"),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_template_is_refused_even_where_bad_records_are_skipped(train, name):
    with pytest.raises(TokenizerError, match=r"chat template was stopped at its limit of 200,\d+ steps"):
        train([RECORD], ENDLESS[name], on_error="skip")


def test_endless_recursion_is_refused(train):
    with pytest.raises(BadRecordError, match="recursion"):
        train([RECORD], "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")


def test_the_limit_grows_with_the_chat():
    messages = [user("a" * 100)] * 700
    template = compile_template(
        "{% set ns = namespace(text='') %}{% for m in messages %}{% for other in messages %}{% endfor %}"
        "{% set ns.text = ns.text + m.content %}{% endfor %}{{ ns.text }}"
    )
    assert render(template, {"messages": messages}) == "a" * 70_000


def test_but_far_less_than_its_length_for_each_message():
    with pytest.raises(TokenizerError, match=r"limit of 4,\d{3},\d{3} steps"):
        render(compile_template("{{ 'a' * 10**9 }}"), {"messages": [user("a" * 2000)] * 200})


def test_a_loop_counts_only_the_turns_that_it_takes():
    template = compile_template("{% for m in messages %}" + looping("{{ i }}{% break %}") + "{% endfor %}")
    assert render(template, {"messages": [user("a")] * 5}) == "00000"
