"""The demo, the examples and the benchmark runner, as users run them."""

import csv
import gzip
import json
import os
import re
from types import SimpleNamespace

import pytest
import torch

from benches import dlrm, peers
from benches.__main__ import check_and_time_wall
from benches.case import OURS, Case
from benches.dlrm_profile import Profile
from examples import click_log
from tests.support import REFERENCE_PAGES, ROOT, assert_succeeds, run_python
from tests.torchrec_jobs import ON_LOOPBACK

pytestmark = pytest.mark.unsanitized

HEADER = ",timestamp,item_id,click,position,propensity_score," + ",".join(click_log.PROFILE_COLUMNS)


def log_text(num_rows=200):
    """Three profiles, of which one has a history longer than the example keeps."""
    rows = [
        f"{i},2019-11-24 00:{i // 60:02}:{i % 60:02}+00:00,{i},{int(i % 15 == 0)},{i % 3},0.{i},"
        f"a,b,c,{min(i % 5, 2)}"
        for i in range(num_rows)
    ]
    return "\n".join([HEADER, *rows])


def test_demo(device):
    process = run_python("-m", "serrate", "--device", device)
    assert_succeeds(process)
    assert process.stdout.count(" agree ") == 8
    assert f"torch {torch.__version__}" in process.stdout


def test_click_log(tmp_path, device):
    path = tmp_path / "log.csv.gz"
    path.write_bytes(gzip.compress(log_text().encode()))
    process = run_python("examples/click_log.py", path, "--device", device)
    assert_succeeds(process)
    assert process.stdout.count("ok  ") == 11
    assert "built 3 histories of 40 to 120 items" in process.stdout
    first, last = re.search(r"from a loss of (\S+) to (\S+)", process.stdout).groups()
    assert float(last) < float(first) / 10


@pytest.mark.parametrize(
    "text",
    [
        log_text(7),
        log_text(7).replace(",a,b,", ",,\u6771\u4eac,"),
        log_text(7).upper().replace(",", ", ").replace("\n3", " \r\n,,,\r\n3"),
    ],
    ids=["clean", "an empty column and a Japanese one", "upper case, spaces and an empty row"],
)
def test_click_log_puts_each_profiles_newest_item_first(text, tmp_path):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    log = click_log.read_log(tmp_path / "log.csv", "cpu")
    order, lengths = click_log.group_by_profile(click_log.hash_profiles(log.strings, "cpu"))
    histories = log.item_ids[order].split(lengths.tolist())
    assert sorted(history.tolist() for history in histories) == [[4, 3, 2], [5, 0], [6, 1]]


@pytest.mark.parametrize("separator", [",", "\t", ";"], ids=["commas", "tabs", "semicolons"])
def test_click_log_keeps_every_text_as_it_is(separator, tmp_path):
    texts = ["NA", "None", "null", "nan", "", "007", "a,b;c\td"]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(HEADER.split(","))
        writer.writerows(
            [i, "2019-11-24", i, 0, 1, 0.5, *[text] * 4] for i, text in enumerate(texts)
        )
    log = click_log.read_log(tmp_path / "log.csv", "cpu")
    assert log.strings == [[text.encode() for text in texts]] * 4
    assert log.item_ids.tolist() == list(range(7))
    assert [column.tolist() for column in log.numeric] == [[1] * 7, [0.5] * 7]


@pytest.mark.parametrize("missing", ["", "NA", "NaN", "null", "#N/A"])
def test_click_log_takes_a_missing_number(missing, tmp_path):
    (tmp_path / "log.csv").write_text(log_text(3).replace(",0.1,", f",{missing},"))
    _, scores = click_log.read_log(tmp_path / "log.csv", "cpu").numeric
    torch.testing.assert_close(scores, torch.tensor([0.2, torch.nan, 0]), equal_nan=True)


def test_click_log_names_a_missing_file(tmp_path):
    process = run_python("examples/click_log.py", tmp_path / "absent.csv")
    assert process.returncode == 1
    assert process.stderr.startswith(f"cannot read {tmp_path / 'absent.csv'}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read"),
        (HEADER, "has no impressions"),
        (log_text().replace("user_feature_2", "other"), r"has no column user_feature_2\."),
        (f"Clicks, November\n{log_text()}", "cannot read .* header"),
        (log_text().replace(",0.7,a,", ",0.7,Osaka, Japan,"), "cannot read .*(line 9|header)"),
        (log_text().replace("+00:00,7,", "+00:00,seven,"), "column item_id .*'seven'"),
        (log_text().replace("+00:00,7,", "+00:00,,"), "column item_id .* has a bad value"),
        (log_text().replace("2019-11-24 00:01", "noon"), "column timestamp .* has a bad value"),
    ],
    ids=lambda value: value[:20],
)
def test_click_log_names_what_is_wrong(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(click_log.BadLog, match=message):
        click_log.read_log(tmp_path / "log.csv", "cpu")


def run_training(*arguments):
    """On one thread: these models are so small that threads would mostly wait for each other."""
    process = run_python(*arguments, env=os.environ | ON_LOOPBACK | {"OMP_NUM_THREADS": "1"})
    assert_succeeds(process)
    return process.stdout


def progress_in(output):
    reports = re.findall(r"step +\d+: loss (\S+), accuracy (\S+)%", output)
    assert len(reports) >= 10, output
    return [[float(number) for number in column] for column in zip(*reports, strict=True)]


@pytest.mark.peer("torchrec")
@pytest.mark.parametrize(
    ("device", "world_size"),
    [("cpu", None), ("cpu", 2), pytest.param("cuda", None, marks=pytest.mark.cuda)],
)
def test_the_torchrec_example_learns(device, world_size):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    launcher = (*torchrun, f"--nproc-per-node={world_size}") if world_size else ()
    program = "tests/clean_exit.py", "examples/torchrec_dlrm.py"
    output = run_training(*launcher, *program, "--device", device, "--steps", 80)
    assert f"world size {world_size or 1}, on {device}" in output
    losses, accuracies = progress_in(output)
    # Without the ids, a loss of log 2 is about the best.
    assert losses[0] > 0.6 > 0.45 > losses[-1]
    assert accuracies[-1] > 78


def test_the_sequence_example_learns(device):
    losses, accuracies = progress_in(run_training("examples/sequence_model.py", "--device", device))
    assert losses[-1] < losses[0] / 2
    # Without attention it could only guess. Noise and first items keep it from 100.
    assert accuracies[0] < 10 < 75 < accuracies[-1]


@pytest.mark.peer("torchrec")
def test_the_dlrm_benchmark_times_each_library_that_is_installed():
    options = "--tiny", "--device=cpu", "--rounds=2", "--steps=1", "--top=3"
    output = run_training("-m", "benches.dlrm", *options)
    rows = re.findall(r"\| float32 \| (\w+) +\| +(\S+) \|.* (\S+)% \|\n", output)
    has_fbgemm = peers.is_installed("fbgemm")
    assert [library for library, *_ in rows] == ["serrate", *["FBGEMM"] * has_fbgemm]
    assert all(float(step) > 0 and float(share) > 0 for _, step, share in rows)
    assert "serrate::_embedding_backward__update" in output
    assert ("serrate and FBGEMM agree" in output) == has_fbgemm
    assert ("fbgemm::split_embedding_backward" in output) == has_fbgemm


def test_the_cache_benchmarks(device):
    output = run_training("-m", "benches.cache", "--tiny", "--device", device)
    hit_rates = re.findall(r"\| serrate +\| +[\d.]+ \| +(\S+)% \|", output)
    assert len(hit_rates) == 3
    assert all(20 < float(rate) < 100 for rate in hit_rates)
    output = run_training("-m", "benches.cache", "--tiny", "--large", "--device", device)
    assert "the rows that changed are those that were looked up" in output


def test_the_soak(device):
    ops = "^jagged_to_padded_dense|^fused_hash|^_embedding_backward__update"
    output = run_training("-m", "benches.soak", "--tiny", "--device", device, "--ops", ops)
    assert int(re.search(r"(\d+) calls of", output)[1]) >= 5000
    assert output.count("|   10x |") == 5


def test_a_dlrm_that_trains_differently_is_not_timed():
    with pytest.raises(SystemExit, match="serrate and FBGEMM disagree"):
        dlrm.check({"serrate": [0.7, 5.0], "FBGEMM": [0.7, 5.1]})


def test_a_gpu_profile_gives_a_library_the_kernels_that_its_ops_launch():
    def event(device, name, time, parent=None, kernels=(), is_annotation=False):
        return SimpleNamespace(
            name=name,
            device_type=SimpleNamespace(name=device),
            is_user_annotation=is_annotation,
            self_cpu_time_total=time,
            time_range=SimpleNamespace(elapsed_us=lambda: time),
            cpu_parent=parent,
            kernels=[SimpleNamespace(name=name, duration=time) for name, time in kernels],
        )

    lookup = event("CPU", "fbgemm::lookup", 2, kernels=[("gather", 40)])
    events = [
        lookup,
        event("CPU", "aten::fill_", 2, lookup, [("fill", 4)]),
        event("CPU", "aten::fill_", 2, None, [("fill", 6)]),
        *(event("CUDA", "gather", 40), event("CUDA", "fill", 4), event("CUDA", "fill", 6)),
        event("CUDA", "void serrate::scan()", 8),
        event("CUDA", "## forward 7 ##", 100, is_annotation=True),
    ]
    profile = Profile.of(events, num_steps=2)
    assert profile.kernels == {"gather": 20, "fill": 5, "void serrate::scan()": 4}
    assert profile.sparse_kernels == {"gather": 20, "fill": 2, "void serrate::scan()": 4}
    assert profile.host_ops == {"fbgemm::lookup": 1, "aten::fill_": 2}


def test_benchmarks_write_a_table_and_json(tmp_path, device):
    pattern = "^tiny to dense$|64 rows|4 columns bucketize$|E6 lookup|E6 step"
    process = run_python("-m", "benches", pattern, "--device", device, "--out", tmp_path)
    assert_succeeds(process)
    cases = json.loads((tmp_path / "benchmarks.json").read_text())["cases"]
    table = (tmp_path / "benchmarks.md").read_text()
    assert len(cases) == 5
    for name, case in cases.items():
        assert name in table
        assert "PyTorch" in case["times"] or name == "E6 step"
        assert case["times"]["serrate"]["wall_us" if device == "cpu" else "device_us"]["median"] > 0


def test_the_chart_shows_losses_to_a_peers_fastest_kernel(tmp_path):
    def case(**times):
        clocks = {name: {"wall_us": {"median": time}} for name, time in times.items()}
        return {"family": "embedding", "floor_us": 1, "times": clocks}

    cases = {
        "won": case(serrate=2, FBGEMM=8, PyTorch=1),
        "lost": case(serrate=2, FBGEMM=8, **{"FBGEMM v2 bare": 1}),
        "tied": case(serrate=2, FBGEMM=2),
        "sweep alone": case(serrate=2),
    }
    paths = tmp_path / "benchmarks.json", tmp_path / "speed.svg"
    paths[0].write_text(json.dumps({"device": "abacus", "cases": cases}))
    assert_succeeds(run_python("-m", "benches.chart", *paths))
    texts = set(re.findall(r">([^<>]+)</text>", paths[1].read_text()))
    assert {"Lookups", "median 1.0x", "fastest in 1 of 3", "Lookups, sweep", "no peer"} <= texts


def test_a_wrong_answer_is_not_timed():
    case = Case({OURS: torch.ones, "peer": torch.zeros}, [(3,)], floor_bytes=12)
    with pytest.raises(SystemExit, match="serrate and peer disagree"):
        check_and_time_wall(case)


def test_a_missing_requirement_fails_instead_of_skipping():
    environment = os.environ | {"SERRATE_TRTLLM_LIBRARY": ""}
    process = run_python("-m", "pytest", "--require", "trtllm", "--collect-only", env=environment)
    assert process.returncode != 0
    assert "trtllm is required, but SERRATE_TRTLLM_LIBRARY is not set" in process.stderr


@pytest.mark.parametrize("page", REFERENCE_PAGES)
def test_the_examples_in_the_op_reference_hold(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert len(examples) >= 2
    exec("\n".join(examples), {"torch": torch})
