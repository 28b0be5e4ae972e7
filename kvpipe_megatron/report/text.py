"""Plain text that is identical on a terminal, in a pipe and in a log."""

import textwrap
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest

WIDTH = 80
_GAP = "  "


def wrap_paragraph(text: str, indent: str = "") -> str:
    """Wrap `text` to WIDTH, with `indent` before each continuation line."""
    return textwrap.fill(
        text, WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def format_table(rows: Sequence[Mapping[str, str]], left_aligned: Collection[str] = ()) -> str:
    """Render `rows` of {heading: cell} without empty columns.

    The columns whose headings are in `left_aligned` wrap at spaces to fit WIDTH. No other cell is
    ever split, so a table that cannot fit is wider.
    """
    columns = {
        heading: [heading, *(row[heading] for row in rows)]
        for heading in rows[0]
        if any(row[heading] for row in rows)
    }
    widths = {
        heading: max(len(line) for cell in cells for line in cell.split("\n"))
        for heading, cells in columns.items()
    }
    for heading in reversed([heading for heading in list(columns)[1:] if heading in left_aligned]):
        excess = sum(widths.values()) + len(_GAP) * (len(widths) - 1) - WIDTH
        max_word_length = max(map(len, " ".join(columns[heading]).split()))
        widths[heading] = max(max_word_length, widths[heading] - max(excess, 0))
    header_height = max(heading.count("\n") for heading in columns)
    lines = []
    for index, cells in enumerate(zip(*columns.values(), strict=True)):
        blocks = [
            ("\n" * (header_height - cell.count("\n")) + cell).split("\n")
            if index == 0
            else textwrap.wrap(cell, widths[heading], break_on_hyphens=False) or [""]
            for heading, cell in zip(columns, cells, strict=True)
        ]
        for parts in zip_longest(*blocks, fillvalue=""):
            padded = (
                part.ljust(width) if heading in left_aligned else part.rjust(width)
                for (heading, width), part in zip(widths.items(), parts, strict=True)
            )
            lines.append(_GAP.join(padded))
        if index == 0:
            lines.append("-" * len(lines[0]))
    return "\n".join(line.rstrip() for line in lines)


def join_sections(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def join_lines(*parts: str | None) -> str:
    return "\n".join(part for part in parts if part)
