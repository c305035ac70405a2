"""The names that users' files may hold: the globals in pickles, and the ops in exported programs.

A line of `stable_names.txt` never changes or goes away. Running this module adds the public ops
that are new. Any other name is added by hand, because it has to be served for ever.
"""

from pathlib import Path

import torch

import serrate

FILE = Path(__file__).with_suffix(".txt")
LINES = set(FILE.read_text().splitlines())
SCHEMAS = {line for line in LINES if "(" in line}
GLOBALS = LINES - SCHEMAS


def schema_of(name):
    return str(getattr(torch.ops.serrate, name).default._schema)


def name_in(schema):
    return schema.removeprefix("serrate::").partition("(")[0]


if __name__ == "__main__":
    new = set(serrate.ops.__all__) - set(map(name_in, SCHEMAS))
    FILE.write_text("".join(f"{line}\n" for line in sorted(LINES | set(map(schema_of, new)))))
