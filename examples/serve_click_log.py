"""Trains the model of `click_log.py`, quantises it, and packages it for `server.cpp`.

The package takes raw columns, so the server needs neither the hashes nor the buckets.
"""

import argparse
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

import serrate
from examples import click_log
from serrate import nn


class Scorer(torch.nn.Module):
    bounds: Tensor

    def __init__(self, model: click_log.ClickModel, bounds: list[Tensor]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("bounds", torch.stack(bounds))

    def forward(self, item_ids: Tensor, numbers: Tensor, text: Tensor, ends: Tensor) -> Tensor:
        """Returns each impression's chance of a click.

        `numbers` has a row for each. `text` has the bytes of each one's profile in turn, and
        `ends` a row with the end of each of its strings.
        """
        offsets = torch.nn.functional.pad(ends.flatten(), (1, 0))
        (hashes,) = serrate.ops.fused_hash([text], [offsets], "farm")
        buckets = serrate.ops.fused_bucketized(numbers.unbind(1), self.bounds.unbind())
        names = "item_id", *click_log.PROFILE_COLUMNS, *click_log.NUMERIC_COLUMNS
        columns = item_ids, *hashes.view(ends.shape).unbind(1), *buckets
        return self.model(dict(zip(names, columns, strict=True))).sigmoid()


def request_of(log: click_log.Log) -> tuple[Tensor, ...]:
    strings = [each for profile in zip(*log.strings, strict=True) for each in profile]
    text = torch.tensor([*b"".join(strings)], dtype=torch.uint8).view(torch.int8)
    ends = torch.tensor([*accumulate(map(len, strings))]).view(len(log.item_ids), -1)
    device = log.item_ids.device
    return log.item_ids, torch.stack(log.numeric, 1), text.to(device), ends.to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", type=Path, default=Path("click.pt2"), help="the file to write")
    parser.add_argument("--bits", type=int, choices=(8, 4), default=8)
    parser.add_argument("--scores", type=Path, help="a file for the scores of the log")
    options, log = click_log.read_command_line(parser)

    torch.manual_seed(0)
    ids = click_log.ids_of(log)
    model = click_log.train(ids, log.clicks).eval().requires_grad_(False)
    scorer, request = (
        Scorer(nn.quantize(model, options.bits), click_log.bucket_bounds(log)),
        request_of(log),
    )
    scores = scorer(*request)
    print(f"quantising moves a score by at most {(scores - model(ids).sigmoid()).abs().max():.5f}")
    if options.scores:
        torch.save(scores, options.scores)

    rows, size = {0: torch.export.Dim("impressions")}, {0: torch.export.Dim("bytes")}
    program = torch.export.export(scorer, request, dynamic_shapes=(rows, rows, size, rows))
    torch._inductor.aoti_compile_and_package(program, package_path=str(options.package))
    print(f"wrote {options.package}, whose ops are in {serrate.library_path()}")


if __name__ == "__main__":
    main()
