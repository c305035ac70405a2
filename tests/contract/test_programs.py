"""The demo and the examples, as users run them."""

import csv
import gzip
import os
import re
from functools import partial

import pytest
import torch

from examples import click_log, sequence_model
from harness.support import (
    REFERENCE_PAGES,
    ROOT,
    assert_succeeds,
    run_python,
    run_training,
)

pytestmark = pytest.mark.unsanitized

HEADER = ",timestamp,item_id,click,position,propensity_score," + ",".join(click_log.PROFILE_COLUMNS)


def log_text(num_rows=200):
    """Each impression has an item of its own, and one of three profiles."""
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
    options = "--device", device, "--save", tmp_path / "model.pt"
    output = run_training("examples/click_log.py", path, *options)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 10
    model, log = click_log.ClickModel(), click_log.read_log(path, "cpu")
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert torch.equal(model(click_log.ids_of(log)) > 0, log.clicks > 0)


@pytest.mark.parametrize(
    "text",
    [
        log_text(7),
        log_text(7).replace(",a,b,", ",,\u6771\u4eac,"),
        log_text(7).upper().replace(",", ", ").replace("\n3", " \r\n,,,\r\n3"),
    ],
    ids=["clean", "an empty column and a Japanese one", "upper case, spaces and an empty row"],
)
def test_click_log_tells_profiles_apart(text, tmp_path):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    ids = click_log.ids_of(click_log.read_log(tmp_path / "log.csv", "cpu"))
    profiles = sum(ids[name] for name in click_log.PROFILE_COLUMNS)
    histories = [ids["item_id"][profiles == profile] for profile in profiles.unique()]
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
    program = "tests/torchrec/clean_exit.py", "examples/torchrec_dlrm.py"
    output = run_training(*launcher, *program, "--device", device, "--steps", 80)
    assert f"world size {world_size or 1}, on {device}" in output
    losses, accuracies = progress_in(output)
    # Without the ids, a loss of log 2 is about the best.
    assert losses[0] > 0.6 > 0.45 > losses[-1]
    assert accuracies[-1] > 78


def test_the_sequence_example_learns(device):
    losses, accuracies = progress_in(run_training("examples/sequence_model.py", "--device", device))
    assert losses[-1] < losses[0] / 2
    # Without attention it could only guess. Noise keeps it from 100.
    assert accuracies[0] < 10 < 75 < accuracies[-1]


def test_the_sequence_example_equals_its_padded_form(device, monkeypatch):
    model = sequence_model.NextItemModel().to(device)
    batch = sequence_model.generate_histories(torch.randperm(50), device)

    def logits_and_gradients():
        model.zero_grad()
        (logits := model(*batch)).square().mean().backward()
        return logits, model.project_in.weight.grad, model.to_query.weight.grad

    jagged = logits_and_gradients()
    padded = partial(sequence_model.attend_padded, length=sequence_model.MAX_LENGTH)
    monkeypatch.setattr(sequence_model, "attend", padded)
    torch.testing.assert_close(jagged, logits_and_gradients(), rtol=1e-4, atol=1e-4)


def test_a_missing_requirement_fails_instead_of_skipping():
    environment = os.environ | {"SERRATE_TRTLLM_LIBRARY": ""}
    process = run_python("-m", "pytest", "--require", "trtllm", "--collect-only", env=environment)
    assert process.returncode != 0
    assert "trtllm is required, but SERRATE_TRTLLM_LIBRARY is not set" in process.stderr


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", REFERENCE_PAGES)
def test_the_examples_in_the_op_reference_hold(page):
    examples = examples_in(page)
    assert len(examples) >= 2
    exec("\n".join(examples), {"torch": torch})


def test_the_guide_runs(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples_in("guide/pytorch.md"))
    exec(code.replace("torch.cuda.is_available()", str(device == "cuda")), names := {})
    assert names["resumed"].tables["item"].weight.device.type == device


def test_the_guide_to_keyed_tables_runs(device):
    code = "\n".join(examples_in("guide/keyed.md"))
    exec(code.replace("torch.cuda.is_available()", str(device == "cuda")), names := {})
    assert names["server"]["item"].weight.device.type == device


def test_the_guide_to_serving_runs(device, capsys):
    code = "\n".join(examples_in("guide/serving.md"))
    exec(code.replace("torch.cuda.is_available()", str(device == "cuda")), {})
    rows = capsys.readouterr().out.splitlines()
    assert len(rows) == 6
    assert all(row in (ROOT / "docs/guide/serving.md").read_text() for row in rows), rows


@pytest.mark.peer("torchrec")
def test_the_guide_to_sequences_runs():
    """It switches the process, so it gets one of its own."""
    assert_succeeds(run_python("-c", "\n".join(examples_in("guide/sequences.md"))))
