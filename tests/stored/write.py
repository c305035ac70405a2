"""Stores everything that the installed serrate lets users store, with the answers it then gives.

    python -m tests.stored.write DEVICE tests/stored/format1-DEVICE.tar.xz

Run it once for each release whose formats differ, and commit the archive beside this file.
"""

import io
import sys
import tarfile

import torch

from harness.samples import SAMPLES
from tests.stored import cases

#: `torch.export.save` cannot store their nested lists.
UNSTORABLE = (
    "fused_number_mask",
    "fused_string_mask",
    "kt_regroup_arguments",
    "regroup_keyed_tensor",
)


class Call(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, *args):
        return getattr(torch.ops.serrate, self.name)(*args)


def bytes_of(thing, save=torch.save):
    save(thing, file := io.BytesIO())
    return file.getvalue()


def programs(name, module, args):
    program = torch.export.export(module, args)
    for form, each in (("program", program), ("decomposed", program.run_decompositions())):
        for node in each.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has the writer's paths.
        stored = bytes_of(each, torch.export.save)
        yield f"{form}/{name}", stored
        yield f"{form} answers/{name}", bytes_of((args, module(*args)))


def modules(device):
    for name in (*cases.TABLES, *cases.OTHERS):
        module = cases.build(name, device)
        if name in cases.TABLES:
            module.init_embedding_weights_uniform(-1, 1)
            cases.answers(module, name, device)
        yield f"pickle/{name}", bytes_of(module)
        if isinstance(module, torch.nn.Module):
            yield f"state_dict/{name}", bytes_of(module.state_dict())
        yield f"answers/{name}", bytes_of(cases.answers(module, name, device))
        is_cached = "CACHING" in name or "LFU" in name
        if isinstance(module, torch.nn.Module) and not is_cached:
            yield from programs(name, module, cases.arguments(name, device))


def ops(device):
    for name, sample in SAMPLES.items():
        if name not in UNSTORABLE:
            yield from programs(name, Call(name), sample(5, device))


def main(device, path):
    torch.manual_seed(0)
    with tarfile.open(path, "w:xz") as archive:
        # The ops' programs are the same on every device.
        for name, stored in (*modules(device), *(ops(device) if device == "cpu" else ())):
            member = tarfile.TarInfo(name)
            member.size = len(stored)
            archive.addfile(member, io.BytesIO(stored))


if __name__ == "__main__":
    main(*sys.argv[1:])
