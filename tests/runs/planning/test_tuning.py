"""--tune: the sweep, the choice, and what becomes of it."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from conftest import get_exit_message, make_arrays, read_records

import activity_reg
import reg_shortcomings
import runs

TABLE = Path("results/activity_reg/custom/table.md")


def test_tuning_takes_the_best_on_validation_data_then_trains_on_all(run_cli, trained_configs):
    (row,) = run_cli("--method", "dar", "--tune", "--setting", "disjoint", "--batch-size", "8")
    *sweep, final = trained_configs
    assert [(c.lam, c.score_on, c.held_out) for c in sweep] == [
        (lam, "validation", 0.1) for lam in (1.8, 5.4, 18, 54, 180)
    ]
    scores = {record.config.lam: record.result.accuracy for record in read_records() if record.config in sweep}
    assert len(set(scores.values())) > 1 and scores[float(row["lambda"])] == np.nanmax(list(scores.values()))
    assert (final.score_on, final.held_out) == ("test", 0)


def test_the_first_paper_tunes_each_setting_and_finishes_a_seed_before_the_next(trained_configs, no_figures):
    np.savez("a.npz", **make_arrays(train=10))
    flags = ["--datasets", "a.npz", "a.npz", "--epochs", "1", "--method", "ewc", "--seeds", "0", "1", "--tune"]
    reg_shortcomings.main([*flags, "--experiment", "figure2", "diagnosis", "figure3"])
    assert [c.lam for c in trained_configs[:24]] == [0.1, 1, 2, 5, 10, 20, 100, 1000] * 3
    expected = itertools.product((0, 1), ("disjoint", "task-label", "joint"))
    assert [(c.seed, c.setting) for c in trained_configs[24:]] == list(expected)


@pytest.mark.parametrize(
    ("scores", "best", "edge"),
    [((0.5, 0.6, 0.7), 8, True), ((0.7, 0.6, 0.5), 2, True), ((0.5, 0.7, None), 4, False), ((0.7, 0.7, 0.7), 4, False)],
)
def test_an_own_grid_and_its_edge(stub_training, run_cli, capsys, scores, best, edge):
    stub_training(lambda config: dict(zip((2, 4, 8), scores, strict=True))[config.lam])
    (row,) = run_cli("--method", "sar", "--tune", "8", "2", "4")
    assert float(row["lambda"]) == best and ("edge of the grid" in capsys.readouterr().out) == edge
    assert f"λ = {best} (tuned{', at the' if edge else ')'}" in TABLE.read_text()


def test_a_choice_that_diverges_gives_way_to_the_next_best(stub_training, run_cli, capsys):
    stub_training(lambda c: None if (c.score_on, c.seed) == ("test", 1) and c.lam > 2 else c.lam / 10)
    found = activity_reg.run("--data small.npz --epochs 2 --method sar --seeds 0 1 --tune 1 2 4 8")
    assert [(record.config.lam, record.result.status) for record in found] == [(2, "ok")] * 2
    assert "lam = 8; lam = 4" in capsys.readouterr().out
    assert len(run_cli("--report", "--tune", "1", "2", "4", "8")) == 6
    assert "λ = 2 (next best)" in TABLE.read_text() and "tuned)" not in TABLE.read_text()


@pytest.mark.parametrize("where", ["validation", "test"])
def test_if_every_value_diverges_that_is_an_error_once_the_others_are_done(stub_training, run_cli, where):
    stub_training(lambda c: None if (c.method, c.score_on) == ("dar", where) else 0.5)
    assert "every value diverged" in get_exit_message(
        lambda flags: run_cli(*flags), "--method", "dar", "sar", "--tune", "1", "2"
    )
    assert "| SAR" in TABLE.read_text()


def test_report_shows_what_the_same_flags_show(stub_training, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        runs.reporting.figures, "render_figures", lambda results: drawn.append(results.get_group("sar")) or {}
    )
    stub_training(lambda c: 0.9 if c.lam == 7 else 0.5)
    for flags in ("", "--tune 3 7 9", "--report", "--report --tune 3 7 9"):
        activity_reg.run(f"--tasks 2 --method sar gem {flags}")
        claims = Path("results/activity_reg/table1/claims.md").read_text()
        tuned = "--tune" in flags
        assert drawn[-1][0].config.lam == (7 if tuned else 100) and ("+0.4000" in claims) == tuned


def test_each_grid_keeps_its_own_directory(stub_training, run_cli):
    stub_training(lambda c: 0.5)
    for grid in (("30", "100"), ("0.1", "1")):
        run_cli("--method", "sar", "--tune", *grid)
    sweeps = [path.read_text() for path in TABLE.parent.glob("*/tuning.md")]
    assert sorted(("λ = 30" in text, "λ = 0.1" in text) for text in sweeps) == [(False, True), (True, False)]


def test_the_stand_in_is_tuned_over_three_seeds_for_each_noise_rate(stub_training):
    best = {0: 1, 0.065: 2}  # but seed 0 alone would choose the other
    stub_training(lambda c: 0.5 + 0.1 * ((c.lam == best[c.label_noise]) == (c.seed > 0)))
    found = activity_reg.run("--quick --experiment noise --method si --seeds 0 1 2 3 --tune 1 2")
    assert {record.config.label_noise: record.config.lam for record in found} == best
    assert {r.config.seed for r in read_records("results/quick") if r.config.score_on == "validation"} == {0, 1, 2}


def test_the_other_rows_do_not_wait_for_vcl(stub_training):
    table, seen = Path("results/quick/activity_reg/table1/results.csv"), []
    stub_training(
        lambda c: seen.append((c.method, len(table.read_text().splitlines()) - 1 if table.exists() else 0)) or 0.5
    )
    activity_reg.run("--quick --tasks 2 --seeds 0 1")
    assert [method.startswith("vcl") for method, _ in seen] == [False] * 12 + [True] * 4 and seen[12][1] == 12
