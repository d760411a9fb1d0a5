"""The tuner's search, on made-up timings, and the command on a real model."""

import csv
from dataclasses import replace

import numpy as np
from qmoe.tools import load
from qmoe.tools.tuning import workloads
from qmoe.tools.tuning.search import find_rows
from qmoe.tools.tuning.table import Machine, Row, Tiling
from qmoe.tools.tuning.threads import ThreadSpeed, choose_thread_count, get_thread_counts


def collect_rows(timer):
    return [row for row in find_rows(timer, 256) if row]


def test_a_row_is_bounded_where_it_loses():
    def timer(tiling, m):
        return 1.0 if tiling != Tiling(rows=48) else 0.8 if 81 <= m <= 128 else 1.07

    assert collect_rows(timer) == [Row(81, 128, Tiling(rows=48))]


def test_every_captured_m_is_measured_and_one_loss_ends_the_range():
    def timer(tiling, m):
        return 0.8 if tiling == Tiling(slices=4) and 33 <= m <= 64 and m != 50 else 1.0

    assert collect_rows(timer) == [Row(51, 64, Tiling(slices=4))]


def test_noise_alone_makes_no_row():
    rng = np.random.default_rng(0)
    assert collect_rows(lambda tiling, m: rng.normal(1, 0.02)) == []


def test_another_thread_count_must_be_clearly_faster():
    machine = replace(Machine.detect(), cores=16, processors=32)
    assert get_thread_counts(machine) == [16, 12, 8, 32]
    default, close = ThreadSpeed(16, 1, 1), ThreadSpeed(12, 1.1, 0.95)
    assert choose_thread_count([default, close]) == 16
    assert choose_thread_count([default, close, ThreadSpeed(32, 1, 1.2)]) == 32


def test_tuning_saves_tables_that_load_and_change_no_result(qmoe, tiny_export, tmp_path, monkeypatch):
    # The library told this process its directory when it was first loaded.
    machine = Machine.detect()
    assert machine.directory.parts[-2:] == ("qmoe", "tuning")
    monkeypatch.setattr(Machine, "detect", lambda: replace(machine, directory=tmp_path / "qmoe" / "tuning"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(workloads, "count_cold_copies", lambda *_: 2)
    directory = tiny_export("qwen3_moe")
    before = load(directory).generate("one two", max_tokens=8)
    outcome = qmoe("tune", directory)
    assert outcome.status == 0 and str(tmp_path) in outcome.out
    rows = [row for path in tmp_path.rglob("*.csv") for row in csv.DictReader(path.read_text().splitlines())]
    assert {row["op"] for row in rows} == {"dense", "up", "down"}
    # Q and O have 6 bits, K and V 8, and the head's approximate copy 4.
    assert {row["bits"] for row in rows if row["op"] == "dense"} == {"4", "6", "8"}
    assert ("--threads 1: decode is" in outcome.out) == (machine.cores in (2, 3))
    assert load(directory).generate("one two", max_tokens=8) == before
