"""Unmodified TorchRec trains on serrate as it does on FBGEMM.

On the CPU a job is two processes over gloo. On a GPU it is one over NCCL. All scenarios share one
job for each state of the libraries: FBGEMM alone, serrate switched on over it, and FBGEMM absent.
One more job has a row cache of one set in front of every fused table.
"""

import fcntl
import os

import pytest
import torch

from harness import peers
from tests.torchrec.jobs import Job, run_all
from tests.torchrec.scenarios import ADAM, DP, SAVED_STEPS, SCENARIOS, TWIN, part_of

pytestmark = [pytest.mark.peer("torchrec"), pytest.mark.unsanitized]

WORLD_SIZES = {"cpu": 2, "cuda": 1}
LIBRARIES = [pytest.param("switched", marks=pytest.mark.peer("fbgemm")), "absent"]


def runs(scenario, device):
    """TorchRec's prefetching pipeline needs streams, and a single rank sends no messages."""
    if scenario.prefetches:
        return device == "cuda"
    return scenario.message_type == "FP32" or WORLD_SIZES[device] > 1


def runs_on_fbgemm(scenario, device):
    return device == "cuda" or scenario.runs_on_fbgemms_cpu


def has_twin(scenario, device):
    return scenario.has_twin


def can_be_cached(scenario, device):
    return scenario.sharding != "unsharded" and set(scenario.shardings) != {DP}


def names_on(device, is_chosen=lambda scenario, device: True):
    return [n for n, each in SCENARIOS.items() if runs(each, device) and is_chosen(each, device)]


def for_each_scenario(*is_chosen):
    cases = [
        pytest.param(device, name, marks=[pytest.mark.cuda] * (device == "cuda"))
        for device in WORLD_SIZES
        for name in names_on(device, *is_chosen)
    ]
    return pytest.mark.parametrize(("device", "name"), cases)


def plan_jobs(folder, device):
    names, twins = names_on(device), [name + TWIN for name in names_on(device, has_twin)]
    tasks = {"absent": names + twins, "cached": names_on(device, can_be_cached)}
    if peers.is_installed("fbgemm"):
        tasks |= {"switched": names, "FBGEMM": names_on(device, runs_on_fbgemm)}
    return {
        library: Job(folder / library, library, device, WORLD_SIZES[device], of_library)
        for library, of_library in tasks.items()
    }


@pytest.fixture
def jobs(device, tmp_path_factory):
    """By their libraries. The first test that asks runs them, for all of xdist's workers."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    folder = shared / f"torchrec on {device}"
    jobs = plan_jobs(folder, device)
    with (shared / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            run_all(jobs.values())
    return jobs


def tolerance_of(scenario):
    """As a share of a tensor's largest value. The libraries add in different orders."""
    if scenario.table_type == "FP16":
        return 2**-9  # A sum that differs in its last bit may round to the next float16.
    if scenario.optimizer == ADAM:
        return 1e-4  # In float32, 1 - beta2^step has only four good digits.
    if scenario.message_type == "INT8":
        # FBGEMM's CPU codec adds 1e-8 to a range, which moves some small gradients by one code.
        return 1e-4
    return 1e-5


def difference(actual, expected):
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else float("inf")
    largest = expected.double().abs().max().clamp(min=1e-30)
    return float((actual.double() - expected.double()).abs().max() / largest)


def assert_agree(ours, theirs, tolerance):
    """For the outcomes of each rank. The first step that differs shows in the losses."""
    for rank, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert actual["end"].keys() == expected["end"].keys()
        pairs = {key: (actual["end"][key], shard) for key, shard in expected["end"].items()}
        pairs["losses"] = actual["losses"], expected["losses"]
        differences = {key: difference(*pair) for key, pair in pairs.items()}
        lines = [f"{key}: {each:.1e}" for key, each in differences.items() if not each <= tolerance]
        if lines:
            losses = [f"losses {each.tolist()}" for each in pairs["losses"]]
            heading = f"on rank {rank}, these differ by more than {tolerance:.0e} of their largest"
            pytest.fail("\n".join([heading, *lines, *losses]), pytrace=False)


def test_every_process_ends_well(jobs):
    for job in jobs.values():
        job.assert_ended_well()


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("library", LIBRARIES)
@for_each_scenario(runs_on_fbgemm)
def test_losses_weights_and_optimizer_state_are_fbgemms(jobs, name, library):
    ours, theirs = jobs[library].outcomes(name), jobs["FBGEMM"].outcomes(name)
    assert_agree(ours, theirs, tolerance_of(SCENARIOS[name]))


@for_each_scenario(has_twin)
def test_losses_and_weights_are_those_of_pytorchs_unsharded_tables(jobs, name):
    ours, twins = jobs["absent"].outcomes(name), jobs["absent"].outcomes(name + TWIN)
    for outcome, twin in zip(ours, twins, strict=True):
        whole = {key: tensor for (key, _), tensor in twin["end"].items()}
        outcome["end"] = {k: v for k, v in outcome["end"].items() if k[0].startswith("model/")}
        twin["end"] = {
            (key, corner): part_of(whole[key], corner, shard.shape)
            for (key, corner), shard in outcome["end"].items()
        }
    assert_agree(ours, twins, tolerance_of(SCENARIOS[name]))


@for_each_scenario(can_be_cached)
def test_a_row_cache_changes_no_bit(jobs, name, device):
    """On a GPU, some of PyTorch's own gradients differ from one process to the next."""
    cached = jobs["cached"].outcomes(name)
    assert any("serrate::_embedding_forward__populate" in outcome["ops"] for outcome in cached)
    assert_agree(
        cached,
        jobs["absent"].outcomes(name),
        tolerance_of(SCENARIOS[name]) if device == "cuda" else 0,
    )


@pytest.mark.parametrize("library", LIBRARIES)
@for_each_scenario()
def test_serrate_trains_every_table(jobs, name, library):
    scenario, outcomes = SCENARIOS[name], jobs[library].outcomes(name)
    ops = {op for outcome in outcomes for op in outcome["ops"]}
    called = {f"torch.ops.{op.replace('::', '.')}" for op in ops if op.startswith("fbgemm::")}
    assert called - jobs[library].served_names() == set()
    if scenario.sharding != "unsharded" or scenario.module == "fused bags":
        assert "serrate::_embedding_forward__lookup" in ops
        assert called
    if scenario.sharding not in ("unsharded", "planned"):
        kinds = {"dense" if each == DP else "update" for each in scenario.shardings}
        assert {f"serrate::_embedding_backward__{kind}" for kind in kinds} <= ops

    # So far that no tolerance could hide a missing update.
    for table in range(len(scenario.shardings)):
        moves = [
            difference(outcome["end"][key], shard)
            for outcome in outcomes
            for key, shard in outcome["start"].items()
            if key[0].endswith(f".t{table}.weight")
        ]
        assert max(moves) > max(1e-3, 4 * tolerance_of(scenario))
        assert all(move < 10 for move in moves)


@pytest.mark.parametrize("device", ["cpu"])
def test_the_scenarios_reach_the_ops_that_torchrec_trains_with(jobs):
    outcomes = [outcome for name in names_on("cpu") for outcome in jobs["absent"].outcomes(name)]
    called = {op.partition("::")[2] for outcome in outcomes for op in outcome["ops"]}
    assert called >= {
        "asynchronous_complete_cumsum",
        "batch_index_select_dim0",
        "block_bucketize_sparse_features",
        "expand_into_jagged_permute",
        "group_index_select_dim0",
        "invert_permute",
        "jagged_to_padded_dense",
        "jagged_unique_indices",
        "kt_regroup_arguments",
        "offsets_range",
        "permute_1D_sparse_data",
        "permute_2D_sparse_data",
        "permute_multi_embedding",
        "permute_pooled_embs_auto_grad",
        "regroup_keyed_tensor",
        "segment_sum_csr",
    }


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_messages_are_really_rounded(jobs, dtype):
    narrow, full = (
        jobs["absent"].outcomes(name)[0] for name in (f"{dtype} messages", "mixed, SGD")
    )
    fused_table = next(key for key in full["end"] if key[0].endswith(".t1.weight"))
    error = difference(narrow["end"][fused_table], full["end"][fused_table])
    precision = torch.finfo(getattr(torch, dtype)).eps
    assert precision / 1000 < error < precision


def test_a_checkpoint_of_either_library_continues_in_the_other(jobs, device, tmp_path):
    """Without FBGEMM, serrate continues its own."""
    ours = jobs["absent"]
    theirs = jobs.get("FBGEMM", ours)
    names = [name for name in names_on(device) if SCENARIOS[name].is_saved and name in theirs.tasks]
    assert len(names) >= 2
    writers = {ours.library: theirs, theirs.library: ours}
    readers = [
        Job(tmp_path / f"{library} resuming", library, device, ours.world_size, names, writer)
        for library, writer in writers.items()
    ]
    run_all(readers)
    for reader in readers:
        reader.assert_ended_well()
        for name in names:
            uninterrupted = reader.resumes.outcomes(name)
            for outcome in uninterrupted:
                outcome["losses"] = outcome["losses"][SAVED_STEPS:]
            assert_agree(reader.outcomes(name), uninterrupted, tolerance_of(SCENARIOS[name]))
