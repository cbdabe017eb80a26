"""Users' text and tables of figures, as plain text."""

import unicodedata
from collections.abc import Collection, Sequence

from lm_datamodules.errors import printable


def one_line(text: object) -> str:
    """Users' text as it is shown: anything invisible is spelled out."""
    return printable(str(text)).replace("\n", "\\n").replace("\t", "\\t")


def format_table(rows: Sequence[Sequence[object]], left: Collection[int] = (0,)) -> str:
    """Align `rows`, the first of which is the header. The columns in `left` are text, the rest figures."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(_columns, column)) for column in zip(*cells, strict=True)]

    def padded(number: int, cell: str) -> str:
        gap = " " * (widths[number] - _columns(cell))
        return cell + gap if number in left else gap + cell

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells)


def _columns(text: str) -> int:
    """How many columns of a terminal the text takes."""
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
