"""Writes the table in docs/reference/backends.md from what each back end says that it can do."""

import re

from bundler.backends.registry import BUILT_IN, backend_type
from bundler.launch.validate import spelled
from tests.support import CHECKOUT

PAGE = CHECKOUT / "docs/reference/backends.md"
COLUMNS = {
    "nodes": "Several nodes",
    "after": "Dependencies",
    "map": "Maps",
    "executor": "Executor, hold",
    "retries": "Retries",
    "shell": "Shell, forward, notebook, pdb",
}


def page():
    rows = [
        ["`scheduler`", *COLUMNS.values(), "Also refuses", "Tested against"],
        ["---"] * (len(COLUMNS) + 3),
    ]
    for name in BUILT_IN:
        can = backend_type(name).scheduler_type.capabilities
        marks = ["no" if feature in can.refuses else "yes" for feature in COLUMNS]
        others = ", ".join(sorted(map(spelled, can.refuses - COLUMNS.keys())))
        rows.append(
            [f"`{name}`", *marks, re.sub(r"--[\w-]+", r"`\g<0>`", others), can.tested_against]
        )
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end)", lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
