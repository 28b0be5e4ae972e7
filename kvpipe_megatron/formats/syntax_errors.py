"""The nesting limit and the syntax errors that the JSON and YAML parsers have in common."""

import re

MAX_NESTING = 32
NESTING_LIMIT_MESSAGE = f"values are nested more than {MAX_NESTING} levels, the limit; flatten them"
# Causes that a parser's message does not name, by a pattern on or next to the line of the error.
_SYNTAX_HINTS = {
    rb"```": "remove the Markdown fence",
    rb"\xc2\xa0": "replace the non-breaking space with an ASCII space",
    rb"\xe2\x80[\x98\x99\x9c\x9d]": "replace the curly quotes with straight ones",
}
_SYNTAX_HINTS_BY_LANGUAGE = {
    "YAML": {rb"\t": "indent with spaces, not tabs"},
    "JSON": {
        rb"(^|\s)(//|/\*|#)": "remove the comment, which JSON does not allow",
        rb",\s*[]}]": "remove the comma before the closing bracket",
        rb"'|\b(True|False|None)\b": "write JSON's double quotes, true, false and null",
    },
}


def make_syntax_error(problem: str, content: bytes, line_number: int, language: str) -> ValueError:
    """Return the error for `problem` at the 1-based `line_number` of `content`, with any hint."""
    context = b"\n".join(content.splitlines()[max(0, line_number - 2) : line_number + 1])
    hints = _SYNTAX_HINTS | _SYNTAX_HINTS_BY_LANGUAGE[language]
    hint = next((f"; {hint}" for pattern, hint in hints.items() if re.search(pattern, context)), "")
    return ValueError(f"line {line_number}: {problem}{hint}")
