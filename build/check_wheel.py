"""Fails unless a wheel is fit for release. Needs readelf and cuobjdump."""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

TAG = "cp310-abi3-manylinux_2_28_x86_64"
MAX_BYTES = 60_000_000


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def faults(wheel: Path, architectures: list[int]) -> Iterator[str]:
    if not wheel.name.endswith(f"-{TAG}.whl"):
        yield f"its tag is not {TAG}"
    if (size := wheel.stat().st_size) > MAX_BYTES:
        yield f"it has {size:,} bytes, more than {MAX_BYTES:,}"
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        if "serrate/py.typed" not in archive.namelist():
            yield "it lacks py.typed"
        library = archive.extract("serrate/_native.abi3.so", folder)
        dynamic = output_of("readelf", "--dynamic", library)
        code = output_of("cuobjdump", "--list-elf", "--list-ptx", library)

    # Our exceptions are caught in PyTorch, so both must use one C++ runtime and one unwinder.
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):
        if f"[{name}]" not in dynamic:
            yield f"it does not use the system's {name}"
    if re.search(r"\((RPATH|RUNPATH)\)", dynamic):
        yield "it searches a folder of this machine for libraries"

    # Each source file adds one cubin for each architecture, and one PTX.
    found = Counter(re.findall(r"sm_\d+\.(?:cubin|ptx)", code))
    num_sources = max(found.values(), default=1)
    for kind in (*(f"sm_{n}.cubin" for n in architectures), f"sm_{max(architectures)}.ptx"):
        if found[kind] < num_sources:
            yield f"it has {kind} for {found[kind]} of {num_sources} source files"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("architectures", nargs="+", help="as in 8.0 9.0")
    options = parser.parse_args()
    architectures = [int(each.replace(".", "")) for each in options.architectures]
    if found := list(faults(options.wheel, architectures)):
        sys.exit("\n    ".join([f"{options.wheel} is not fit for release:", *found]))
    print(f"{options.wheel.name} is fit for release, at {options.wheel.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
