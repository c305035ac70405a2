"""`python -m serrate run`: runs a program with the switch on in all its Python processes."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_SITE = str(Path(__file__).with_name("site"))


def launch(arguments: Sequence[str]) -> NoReturn:
    """Takes what would follow `python`, or a command such as `torchrun ...`.

    A fresh interpreter gives the script its own `__main__`, exit code and signals, and a torch that
    it has not imported yet.
    """
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("serrate run: -E, -I and -S keep Python from loading the switch")
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != _SITE]
    python_path = os.pathsep.join([_SITE, *others] if any(others) else [_SITE])
    command = _command(arguments)
    try:
        os.execve(command[0], command, os.environ | {"PYTHONPATH": python_path})
    except OSError as error:
        sys.exit(f"serrate run: cannot run {command[0]}: {error.strerror}")


def _command(arguments: Sequence[str]) -> list[str]:
    first, *rest = arguments
    # This interpreter's own commands come first, so its environment need not be activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not first.endswith(".py") and (program := shutil.which(first, path=path)):
        return [program, *rest]
    return [sys.executable, *_interpreter_options(), *arguments]


def _interpreter_options() -> list[str]:
    """The options in front of `-m serrate`, such as the `-u` of torchrun."""
    options = sys.orig_argv[1 : 1 - len(sys.argv)]
    if options[-1] == "serrate":
        options.pop()
    joined_to_m = options.pop().partition("m")[0]  # `-um` is `-u -m`.
    return options if joined_to_m == "-" else [*options, joined_to_m]
