"""What a function's code is, in a form that is the same in every process and version of Python.

Bytecode differs between versions, and text changes with every comment, so the syntax tree is used. Bytecode
stands in where there is no source, or where the file has been edited since it was imported.
"""

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_NO_EFFECT = frozenset({"annotation", "returns", "type_comment", "type_params", "kind", "ctx"})


def outline(code: CodeType) -> object:
    """Its arguments and statements as plain values, without comments, docstrings, types or layout."""
    node = _definition(code)
    return _bytecode(code) if node is None else _plain([node.args, node.body])


def globals_read(code: CodeType) -> set[str]:
    steps = (step for inner in _within(code) for step in dis.get_instructions(inner))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def names_used(code: CodeType) -> set[str]:
    """Globals and attributes alike."""
    return {name for inner in _within(code) for name in inner.co_names}


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _bytecode(code: CodeType) -> object:
    constants = [_bytecode(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return [code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants]


def _definition(code: CodeType) -> _Function | None:
    """The part of its file that compiles to this very code."""
    linecache.checkcache(code.co_filename)
    nodes, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    for twin in compiled:
        if twin.co_qualname == code.co_qualname and _bytecode(twin) == _bytecode(code):
            # Lambdas can share a line. One that holds another comes first.
            return next((node for node in reversed(nodes) if _defines(node, twin)), None)
    return None


@lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[list[_Function], list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has shown them.
            tree = ast.parse(text)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, _Function)], list(_within(module))


def _defines(node: _Function, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name and [*node.decorator_list, node][0].lineno == code.co_firstlineno
    body = node.body
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
    return (
        code.co_name == "<lambda>"
        and node.lineno == code.co_firstlineno
        and all((body.lineno, body.col_offset) <= start for start in starts)
        and all(start < (body.end_lineno, body.end_col_offset) for start in starts)
    )


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value if not _is_docstring(item)]
    if not isinstance(value, ast.AST):
        return value
    # Empty fields are left out, because new versions of Python add some.
    fields = {
        name: _plain(field)
        for name, field in ast.iter_fields(value)
        if name not in _NO_EFFECT and field is not None and field != []
    }
    return [type(value).__name__, fields]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
