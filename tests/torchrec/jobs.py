"""Runs TorchRec jobs, a process for each rank, and reads what came of them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from harness.support import ON_LOOPBACK, ROOT

_ON_FBGEMM = """
import sys
from tests.torchrec.worker import main
main()
assert "serrate" not in sys.modules
"""
_ON_SERRATE = """
import sys, serrate
serrate.install()
from tests.torchrec.worker import main
main()
with open(f"{sys.argv[1]}/{sys.argv[3]}.served", "w") as file:
    print(*(name for name, route in serrate.routes().items() if route.to == "serrate"), file=file)
"""
_WITHOUT_FBGEMM = f"""
import sys
sys.modules["fbgemm_gpu"] = None
{_ON_SERRATE}
assert "fbgemm_gpu" not in open("/proc/self/maps").read()
"""
# TorchRec asks for a cache on a GPU only, so this puts one in front of every fused table.
_BEHIND_A_CACHE = f"""
from serrate.embedding import ComputeDevice, EmbeddingLocation
from serrate.embedding import SplitTableBatchedEmbeddingBagsCodegen as Split
import sys
sys.modules["fbgemm_gpu"] = None
def with_cache(self, embedding_specs, *, build=Split.__init__, **options):
    place = EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CUDA
    build(self, [(*spec[:2], *place) for spec in embedding_specs], **options | {{"cache_sets": 1}})
Split.__init__ = with_cache
{_ON_SERRATE}
"""
#: What a rank runs, for each state of the libraries.
SCRIPTS = {
    "FBGEMM": _ON_FBGEMM,
    "switched": _ON_SERRATE,
    "absent": _WITHOUT_FBGEMM,
    "cached": _BEHIND_A_CACHE,
}


@dataclass(frozen=True)
class Job:
    folder: Path
    library: str
    device: str
    world_size: int
    #: Names of scenarios, and of their twins.
    tasks: list[str]
    #: The job whose checkpoints this one continues from.
    resumes: "Job | None" = None

    def run(self):
        processes = [self.start(rank) for rank in range(self.world_size)]
        try:
            for rank, process in enumerate(processes):
                (self.folder / f"{rank}.status").write_text(str(process.wait(timeout=600)))
        finally:
            for process in processes:
                process.kill()

    def start(self, rank):
        device = "cuda:0" if self.device == "cuda" else "cpu"
        arguments = [self.folder, device, rank, self.world_size, *self.tasks]
        arguments += ["--resume", self.resumes.folder] if self.resumes else []
        ranks = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(self.world_size)}
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log(rank).open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-c", SCRIPTS[self.library], *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | ON_LOOPBACK | ranks | {"OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def log(self, rank):
        return self.folder / f"{rank}.log"

    def fail(self, problem):
        logs = (f"rank {r}: {self.log(r).read_text()[-3000:]}" for r in range(self.world_size))
        pytest.fail("\n".join([f"{self.folder.name} {problem}", *logs]), pytrace=False)

    def assert_ended_well(self):
        statuses = [(self.folder / f"{rank}.status").read_text() for rank in range(self.world_size)]
        if set(statuses) != {"0"}:
            self.fail(f"ended with {statuses}")

    def served_names(self):
        self.assert_ended_well()
        return set((self.folder / "0.served").read_text().split())

    def outcomes(self, task):
        """Of each rank."""
        paths = [self.folder / f"{task}.{rank}.pt" for rank in range(self.world_size)]
        if not all(path.exists() for path in paths):
            self.fail(f"did not finish {task}")
        outcomes = [torch.load(path) for path in paths]
        for outcome in outcomes:
            if "error" in outcome:
                pytest.fail(f"{self.folder.name}, {task}: {outcome['error']}", pytrace=False)
        return outcomes


def run_all(jobs):
    """As many at a time as have a core for each rank, since a rank that waits for another spins."""
    at_a_time = len(os.sched_getaffinity(0)) // max(job.world_size for job in jobs)
    with ThreadPoolExecutor(max(at_a_time, 1)) as pool:
        list(pool.map(Job.run, jobs))
