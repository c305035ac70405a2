"""The click-log example, as users run it."""

import csv
import gzip
import lzma
import re

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from examples import click_log
from harness.support import run_python, run_training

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


def whole_log(path):
    return pa.concat_tables(click_log.read_log(path, 64))


def log_of(text, folder):
    (folder / "log.csv").write_text(text, encoding="utf-8", newline="")
    return whole_log(folder / "log.csv")


def with_history(text, history_of):
    header, *rows = text.splitlines()
    return "\n".join(
        [f"{header},history", *(f"{row},{history_of(i)}" for i, row in enumerate(rows))]
    )


def test_it_learns_and_shows_its_progress(tmp_path, device):
    path = tmp_path / "log.csv.gz"
    path.write_bytes(gzip.compress(log_text().encode()))
    options = "--device", device, "--save", tmp_path / "model.pt"
    output = run_training("examples/click_log.py", path, *options)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 10
    assert "after 40,000 impressions" in output
    model, batch = click_log.ClickModel(), click_log.Impressions.of(whole_log(path), "cpu")
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert torch.equal(model(batch) > 0, batch.clicks > 0)


def test_an_item_is_crossed_with_the_profile_and_the_latest_items(tmp_path, device):
    old_and_new = ["", "5 6 5", " ".join(map(str, range(30))), " ".join(map(str, range(10, 30)))]
    rows = log_of(with_history(log_text(4), old_and_new.__getitem__), tmp_path)
    batch = click_log.Impressions.of(rows, device)
    hashes = torch.zeros(4, 4, dtype=torch.int64, device=device)
    crosses = click_log.crosses_of(batch.item_ids * 0, hashes, batch.history)
    assert crosses["item_and_profile"][1].tolist() == [0, 4, 8, 12, 16]
    ids, offsets = crosses["item_and_history"]
    assert offsets.tolist() == [0, 0, 2, 22, 42]
    assert torch.equal(ids[2:22], ids[22:])


def test_parquet_gives_the_batches_of_csv(tmp_path):
    expected = log_of(
        with_history(log_text(), lambda i: " ".join(map(str, range(i % 4 + 1)))), tmp_path
    )
    table = pyarrow.csv.read_csv(tmp_path / "log.csv").drop_columns("history")
    table = table.append_column("history", expected["history"].cast(pa.large_list(pa.int32())))
    table = table.set_column(3, "Click", table["click"].cast(pa.bool_()))
    table = table.set_column(6, "user_feature_0", table["user_feature_0"].dictionary_encode())
    pyarrow.parquet.write_table(
        table.select(range(table.num_columns)[::-1]), tmp_path / "log.parquet", 70
    )
    assert whole_log(tmp_path / "log.parquet").equals(expected)
    assert [*map(len, click_log.read_log(tmp_path / "log.parquet", 64))] == [64, 64, 64, 8]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_memory_stays_flat_on_a_log_ten_times_as_long(suffix, tmp_path):
    write = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
    rows = log_of(log_text(1000).replace(",a,", f",{'a' * 200},"), tmp_path).drop_columns("history")

    def peak(repeats):
        write(pa.concat_tables([rows] * repeats), path := tmp_path / f"long.{suffix}")
        return max(pa.total_allocated_bytes() for _ in click_log.read_log(path, 4096))

    short, long = peak(60), peak(600)
    assert long - short < 0.1 * (600 - 60) * rows.nbytes


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
        lambda text: text.replace(",", ", ").replace("\n3", "\n \n,,,\n,,,,,,,,,\n3"),
        lambda text: text.replace("item_id,click", '"Item_ID",CLICK '),
    ],
    ids=["from Windows", "spaces and empty rows", "names in upper case"],
)
def test_a_log_as_people_save_it(change, tmp_path):
    assert log_of(change(log_text(7)), tmp_path).equals(log_of(log_text(7), tmp_path))


def test_a_compressed_log(tmp_path):
    (tmp_path / "log[1].csv.xz").write_bytes(lzma.compress(log_text().encode()))
    assert whole_log(tmp_path / "log[1].csv.xz").equals(log_of(log_text(), tmp_path))


@pytest.mark.parametrize("separator", [",", "\t", ";"], ids=["commas", "tabs", "semicolons"])
def test_every_text_stays_as_it_is(separator, tmp_path):
    texts = ["NA", "None", "null", "nan", "", "007", "a,b;c\td", "\u6771\n\u4eac"]
    with (tmp_path / "log.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(HEADER.split(","))
        writer.writerows(
            [i, "2019-11-24", i, 0, 1, 0.5, *[text] * 4] for i, text in enumerate(texts)
        )
    log = whole_log(tmp_path / "log.csv").to_pydict()
    assert [log[name] for name in click_log.PROFILE_COLUMNS] == [texts] * 4
    assert log["item_id"] == list(range(8))
    assert [log[name] for name in click_log.NUMERIC_COLUMNS] == [[1] * 8, [0.5] * 8]


@pytest.mark.parametrize("missing", ["", "NA", "NaN", "null", "#N/A"])
def test_a_missing_number(missing, tmp_path):
    rows = log_of(log_text(3).replace(",0.1,", f",{missing},"), tmp_path)
    _, scores = click_log.Impressions.of(rows, "cpu").numbers
    torch.testing.assert_close(scores, torch.tensor([0, torch.nan, 0.2]), equal_nan=True)


def test_a_missing_file_is_named(tmp_path):
    process = run_python("examples/click_log.py", tmp_path / "absent.csv")
    assert process.returncode == 1
    assert process.stderr.startswith(f"cannot read {tmp_path / 'absent.csv'}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no column item_id"),
        (HEADER + "\n", "has no impressions"),
        (log_text().replace("user_feature_2", "other"), r"has no column user_feature_2\."),
        (log_text().replace("timestamp", "Click"), "has the column click twice"),
        (f"Clicks, November\n{log_text()}", "Its header begins .'Clicks'"),
        (log_text().replace(",0.7,a,", ",0.7,Osaka, Japan,"), "cannot read .*#9: Expected 10 col"),
        (log_text()[:-9], "cannot read .*#201: Expected 10 columns"),
        (log_text().replace("+00:00,7,", "+00:00,seven,"), "column item_id .*'seven'"),
        (log_text().replace("+00:00,7,", "+00:00,,"), "column item_id .* one is missing"),
        (log_text().replace("+00:00,7,0,", "+00:00,,,"), "column item_id .* one is missing"),
        (with_history(log_text(), lambda i: "[1]"), "column history .*'.1.'"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_wrong_is_named(text, message, tmp_path):
    with pytest.raises(click_log.BadLog, match=message):
        log_of(text, tmp_path)
