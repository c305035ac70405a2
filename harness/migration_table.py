"""Rewrites the migration page's table of ops from what each op declares that it replaces."""

import re
from collections import defaultdict
from pathlib import Path

from serrate._core.public import REPLACED

PAGE = Path(__file__).parents[1] / "docs" / "guide" / "migration.md"
_HEADER = "| Ops | How they differ |\n| --- | --- |\n"


def with_current_table(page: str) -> str:
    names = defaultdict(list)
    for name, replaces in REPLACED.items():
        names[replaces].append(f"`{name}`")
    table = _HEADER
    for row in sorted(names, key=lambda replaces: replaces.namespace):
        prefix = "" if row.namespace == "fbgemm" else f"`torch.ops.{row.namespace}`: "
        differences = row.differences.replace("](", "](../reference/")
        table += f"| {prefix}{', '.join(names[row])} | {differences} |\n"
    before, after = re.split(rf"{re.escape(_HEADER)}(?:\|.*\n)*", page)
    return before + table + after


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
