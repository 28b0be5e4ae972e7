"""Rewrites the table of patches in docs/architecture.md from hosts/patches.yaml."""

import re
from pathlib import Path

from kvpipe_megatron.hosts.patch_registry import list_patches

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


def update_patch_table(text: str) -> str:
    """Return the page `text` with the current table between its two markers."""
    rows = ["| target | reason | versions |", "|---|---|---|"]
    for patch in list_patches():
        targets = ", ".join(dict.fromkeys(map(_format_target, patch.targets)))
        rows.append(f"| {targets} | {patch.reason} | {patch.versions} |")
    before, _, after = re.split(r"(?<=<!-- patches -->\n)(.*)(?=<!-- /patches)", text, flags=re.S)
    return before + "\n".join(rows) + "\n" + after


def _format_target(target: str) -> str:
    """Keep the class, or else the last component of the module."""
    module, _, name = target.partition(":")
    return f"`{name}`" if "." in name else f"`{module.rpartition('.')[2]}.{name}`"


if __name__ == "__main__":
    PAGE.write_text(update_patch_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
