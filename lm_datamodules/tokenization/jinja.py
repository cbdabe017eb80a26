"""Jinja's sandbox, set up as chat templates expect to find it."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from lm_datamodules.errors import TokenizerError
from lm_datamodules.tokenization.sandbox import LimitedSandbox

# Ids must not change overnight. This is the day that Llama 3's templates assume when they have no clock.
FIXED_DATE = datetime(2024, 7, 26)


class _GenerationTag(Extension):
    """Puts the two strings of the variable `generation_marks` around each `{% generation %}` block."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (
            nodes.Output([nodes.Getitem(nodes.Name("generation_marks", "load"), nodes.Const(side), "load")])
            for side in (0, 1)
        )
        return nodes.Scope([opening, *body, closing]).set_lineno(line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    """The template, for `sandbox.render`."""
    sandbox = LimitedSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["generation_marks"] = ("", "")
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: FIXED_DATE.strftime(form))
    try:
        return sandbox.from_source(source)
    except TemplateError as error:
        raise TokenizerError(
            f"The chat template is not valid Jinja (line {getattr(error, 'lineno', 1)}: {error}). "
            "Correct it in chat_template.jinja or tokenizer_config.json."
        ) from error
