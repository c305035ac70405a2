"""Times the pooled lookup under many forced plans, beside the plan that the planner picks."""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benches import embedding, timing
from benches.case import OURS
from benches.embedding_shapes import random_shapes
from harness.embedding.plans import PLANS, forced


def time_plans(lookup: Callable[..., Any], batches: timing.Batches) -> list[dict[str, Any]]:
    """The planner's own choice comes first."""
    timed = []
    for plan in [dict[str, int](), *PLANS]:
        with forced(plan):
            timed.append({"plan": plan, "us": timing.graph_time(lookup, batches)})
    return timed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.tuner", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for shape names")
    parser.add_argument("--count", type=int, default=50, help="how many random shapes")
    parser.add_argument("--seed", type=int, default=1, help="the benchmarks judge by seed 0")
    parser.add_argument("--out", type=Path, default=Path("results/plans.json"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("only a GPU has plans")

    results = {}
    for name, shape in random_shapes(options.count, options.seed).items():
        if re.search(options.pattern, name):
            case = embedding.lookup(shape, torch.device("cuda"), has_modules=False)
            planned, *_ = results[name] = time_plans(case.contenders[OURS], case.batches)
            best = min(results[name], key=lambda each: each["us"])
            print(f"{name:50} {planned['us']:8.1f} us, at best {best['us']:8.1f}: {best['plan']}")
    losses = [times[0]["us"] / min(each["us"] for each in times) for times in results.values()]
    print(f"The planner takes {statistics.geometric_mean(losses):.3f} times the best plan's time.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
