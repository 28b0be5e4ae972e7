"""Rewrite the tables of settings in docs/compatibility.md from planning/features/table.py."""

import re
from collections.abc import Iterable
from pathlib import Path

from kvpipe_megatron.planning.capabilities import SLICES, Capability, add_dependents
from kvpipe_megatron.planning.features.rule import Rule
from kvpipe_megatron.planning.features.table import MINDSPEED_LLM, RULES

PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"
COLUMNS = {
    "move": Capability.MOVE,
    "cut": Capability.CUT,
    "slice": SLICES,
    "share": Capability.SHARE,
    "Seq1F1B": Capability.SEQ1F1B,
    "interleave": Capability.INTERLEAVE,
}
HEADER = f"| setting | when | {' | '.join(COLUMNS)} | reason |\n{'|---' * (len(COLUMNS) + 3)}|\n"
PARTLY_BLOCKED = {Capability.SLICE_ATTENTION: "MLP only", Capability.SLICE_MLP: "attention only"}


def format_cell(rule: Rule, capabilities: Capability) -> str:
    blocked = add_dependents(rule.blocks) & capabilities
    if blocked == capabilities:
        return "on request" if rule.is_search_only else "no"
    is_limited = not rule.blocks and not capabilities & (Capability.SHARE | Capability.SEQ1F1B)
    return "limited" if is_limited else PARTLY_BLOCKED.get(blocked, "yes")


def format_row(rule: Rule) -> str:
    names = ", ".join(f"`{name}`" for name in rule.names)
    cells = (format_cell(rule, capabilities) for capabilities in COLUMNS.values())
    return f"| {' | '.join([names, rule.condition, *cells, rule.reason])} |\n"


def format_table(rules: Iterable[Rule]) -> str:
    return HEADER + "".join(map(format_row, rules))


def update_tables(page: str) -> str:
    """Replace the two tables of `page`: that of every host, then MindSpeed-LLM's."""
    tables = [
        format_table(rule for rule in RULES if rule.host != MINDSPEED_LLM),
        format_table(rule for rule in RULES if rule.host == MINDSPEED_LLM),
    ]
    sections = re.split(re.escape(HEADER) + r"(?:\|.*\n)*", page)
    return "".join(map("".join, zip(sections, [*tables, ""], strict=True)))


if __name__ == "__main__":
    PAGE.write_text(update_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
