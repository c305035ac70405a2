"""Without a command, checks the install, and compares each family of ops with plain PyTorch."""

import argparse
import signal
import sys
from collections import defaultdict

import torch

import serrate
from serrate import _demo
from serrate._switch.launch import launch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m serrate", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="the default is a GPU, if any")
    commands = parser.add_subparsers(dest="command")
    run = commands.add_parser(
        "run",
        usage="python -m serrate run (SCRIPT | -m MODULE | COMMAND) [ARGUMENTS ...]",
        help="run a program unedited, with serrate.install() in all its Python processes",
    )
    run.add_argument(
        "SCRIPT", help="a Python script, -m and a module, or a command such as torchrun"
    )
    commands.add_parser("routes", help="list where upstream's names lead after serrate.install()")
    commands.add_parser("library", help="print the path of the library that a server loads")
    return parser


def _print_routes() -> None:
    serrate.install()
    names_by_route = defaultdict(list)
    for name, route in serrate.routes().items():
        names_by_route[route].append(name)
    for (to, why), names in sorted(names_by_route.items()):
        print(f"{to}: {why}" if why else to, *names, sep="\n    ", end="\n\n")


def _main() -> int:
    # Python ignores it, which `routes | head` would show as an error and `run` would pass on.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # What follows `run` is the program's, and argparse would look into it.
    match sys.argv[1:]:
        case ["run", first, *rest] if first not in ("-h", "--help"):
            launch([first, *rest])
    parser = _parser()
    options = parser.parse_args()
    if options.command == "run":
        parser.error("--device does not apply to run")
    if options.command == "routes":
        _print_routes()
        return 0
    if options.command == "library":
        print(serrate.library_path())
        return 0
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        parser.error("PyTorch sees no GPU")
    return _demo.run(torch.device(options.device or ("cuda" if has_gpu else "cpu")))


if __name__ == "__main__":
    sys.exit(_main())
