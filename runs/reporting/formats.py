"""Rows of text as a table in Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, str]]

SPECIAL = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "§": r"\S{}"}
MATHEMATICS = {"λ": r"\lambda", "τ": r"\tau", "Ω": r"\Omega", "±": r"\pm", "<": "<", ">": ">", "|": "|"}
LATEX = {
    **SPECIAL,
    **{character: f"${symbol}$" for character, symbol in MATHEMATICS.items()},
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},
}
LINE_WIDTH = 345  # points, in a plain article
CHARACTER_WIDTH = 4.5  # points, at \footnotesize, with room to spare
COLUMN_GAP = 8  # points


def make_cells(rows: Rows, escape: Callable[[str], str]) -> list[list[str]]:
    """Return the header and the rows, escaped and padded, without the columns that are empty."""
    columns = []
    for name in rows[0]:
        if any(row[name] for row in rows):
            texts = [escape(name), *(escape(row[name]) for row in rows)]
            width = max(len(text) for text in texts)
            columns.append([text.ljust(width) for text in texts])
    return [list(line) for line in zip(*columns, strict=True)]


def format_markdown(caption: str, rows: Rows) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\|*_`<$]|(?<=\])\()", r"\\\1", text)

    header, *body = make_cells(rows, escape)
    rule = ["-" * len(text) for text in header]
    lines = [f"| {' | '.join(line)} |\n" for line in (header, rule, *body)]
    return f"{escape(caption)}\n\n{''.join(lines)}"


def format_latex(caption: str, rows: Rows, label: str = "") -> str:
    """Return a table that needs no package, and fits the line of a plain article."""

    def escape(text: str) -> str:
        return text.translate(str.maketrans(LATEX))

    shares = compute_column_shares(make_cells(rows, str))
    columns = "".join(rf"p{{{share:.3f}\linewidth}}" for share in shares)
    header, *body = (
        " & ".join(rf"\raggedright {text}" for text in line) + r" \tabularnewline" for line in make_cells(rows, escape)
    )
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape(caption)}}}" + (rf"\label{{{label}}}" if label else ""),
        rf"\footnotesize\setlength{{\tabcolsep}}{{{COLUMN_GAP // 2}pt}}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def compute_column_shares(table: Sequence[Sequence[str]]) -> list[float]:
    """Return each column's share of the line. The widest wrap until all fit, but never inside a word."""
    widths = [len(text) + 1 for text in table[0]]
    words = [max(len(word) + 2 for text in column for word in text.split()) for column in zip(*table, strict=True)]
    room = (LINE_WIDTH - COLUMN_GAP * len(widths)) / CHARACTER_WIDTH
    for limit in range(max(widths), 0, -1):
        widths = [max(word, min(width, limit)) for width, word in zip(widths, words, strict=True)]
        if sum(widths) <= room:
            break
    squeeze = min(1, room / sum(widths))
    return [width * squeeze * CHARACTER_WIDTH / LINE_WIDTH - 0.001 for width in widths]


def format_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def escape_formula(value: Any) -> Any:
        """Return `value`, quoted if a spreadsheet would evaluate it as a formula, such as "=1+1"."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: escape_formula(value) for name, value in row.items()} for row in rows)
    return text.getvalue()
