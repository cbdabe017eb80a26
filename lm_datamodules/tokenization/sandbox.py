"""Jinja's sandbox, with a limit on the work of one rendering.

Work is counted in steps and not in seconds, so a template is refused on every machine or on none. A step is
one turn of a loop, one call, or 100 characters that are built or written. This stops a template that is
wrong. It is no defence against one that is written to get round it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from lm_datamodules.errors import TokenizerError

BASE_STEPS = 200_000
CHARACTERS_PER_STEP = 100

_CHARACTERS_AT_ONCE = 100_000  # Of output. Counting each piece by itself would slow every template.
_SEQUENCES = (str, list, tuple, range)
# Filters and methods of strings whose result is as long as a number says.
_PADDING = frozenset({"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "zfill"})
_GROWING_FILTERS = _PADDING | {"format", "join", "list", "pprint", "replace", "string", "sum", "tojson"}


class _Budget:
    """The steps that one rendering may take: `BASE_STEPS`, and more for a long chat."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._limit = BASE_STEPS
        self._spent = 0

    def spend(self, steps: int) -> None:
        self._spent += steps
        if self._spent <= self._limit:
            return
        if self._limit == BASE_STEPS:
            self._limit += self._steps_for_chat()  # Only now, since few renderings come this far.
        if self._spent > self._limit:
            raise TokenizerError(
                f"The chat template was stopped at its limit of {self._limit:,} steps for one chat. A step "
                f"is a turn of a loop, a call, or {CHARACTERS_PER_STEP} characters of text. Correct the "
                "template in chat_template.jinja or tokenizer_config.json."
            )

    def _steps_for_chat(self) -> int:
        """A sound template may go through the whole chat again for each message."""
        messages = self._variables["messages"]
        characters = len(str([messages, self._variables.get("tools")]))
        return len(messages) * (10 * len(messages) + 4 * characters // CHARACTERS_PER_STEP) + characters


# Unset while Jinja compiles. It takes the LookupError to mean that a value is not a constant.
_budget: ContextVar[_Budget] = ContextVar("budget")


def render(template: Template, variables: dict[str, Any]) -> str:
    """Render a template of a `LimitedSandbox`. `variables` holds the chat's `messages`."""
    token = _budget.set(_Budget(variables))
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)


class LimitedSandbox(ImmutableSandboxedEnvironment):
    """Counts the steps of the templates that `from_source` compiles."""

    intercepted_binops = frozenset({"*", "**"})

    def from_source(self, source: str) -> Template:
        for name in _GROWING_FILTERS & self.filters.keys():
            self.filters[name] = _counting(name, self.filters[name])
        self.filters.update(_count_turns=_count_turns, _count_size=_count_size)
        tree = _AddCounting().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """The result is counted before it is made, since it may not fit in memory."""
        if isinstance(left, int) and isinstance(right, int):
            if operator == "*":
                bits = left.bit_length() + right.bit_length()
            else:
                bits = max(left.bit_length() - 1, 0) * max(right, 0)
            _budget.get().spend(bits // 8)  # Long numbers cost far more time than text of their size.
        elif isinstance(left, _SEQUENCES) and isinstance(right, int):
            _count_characters(len(left) * right)
        elif isinstance(left, int) and isinstance(right, _SEQUENCES):
            _count_characters(left * len(right))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _budget.get().spend(1)
        if isinstance(function, LoopContext) and args:  # A recursive loop, given its next items.
            args = (_count_turns(args[0]), *args[1:])
        elif isinstance(text := getattr(function, "__self__", None), str):
            _count_growth(function.__name__, [text, *args])
        return _count_size(super().call(context, function, *args, **kwargs))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins all output with this: a template's, a macro's and a block's."""
        kept = []
        characters = 0
        for piece in pieces:
            kept.append(piece)
            characters += len(piece)
            if characters > _CHARACTERS_AT_ONCE:
                _count_characters(characters)
                characters = 0
        _count_characters(characters)
        return "".join(kept)


class _AddCounting(NodeTransformer):
    """Passes each loop's items, and each result of `+` and `~`, through a filter that counts."""

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_count_turns")
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Expr:
        self.generic_visit(node)
        # In `a + b + c` the whole sum is the longest, so counting it alone is enough.
        if isinstance(node.left, nodes.Filter) and node.left.name == "_count_size":
            node.left = node.left.node or node.left
        return _filtered(node, "_count_size")

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        self.generic_visit(node)
        return _filtered(node, "_count_size")


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _counting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter `function`, with its result counted."""

    @wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        # Jinja hands some filters its own context first.
        given = args[1:] if hasattr(function, "jinja_pass_arg") else args
        _count_growth(name, [*given, *kwargs.values()])
        return _count_size(function(*args, **kwargs))

    return counted


def _count_turns(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.spend(1)
        yield item


def _count_size(value: Any) -> Any:
    if isinstance(value, _SEQUENCES) and len(value) >= CHARACTERS_PER_STEP:
        _budget.get().spend(len(value) // CHARACTERS_PER_STEP)
    return value


def _count_growth(name: str, arguments: Sequence[Any]) -> None:
    """Count in advance where one call can make a result of any size."""
    if name in _PADDING:
        _count_characters(max((width for width in arguments if isinstance(width, int)), default=0))
    elif name == "replace":
        match arguments:
            case [str(text), str(old), str(new)] if len(new) > len(old):
                _count_characters(text.count(old) * len(new))


def _count_characters(count: int) -> None:
    _budget.get().spend(max(count, 0) // CHARACTERS_PER_STEP)
