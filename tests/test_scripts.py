"""Both scripts, end to end, on the bundled data."""

from dataclasses import replace
from pathlib import Path

from conftest import ROOT, make_plan, read_csv_rows, start_process, wait_for_output

import activity_reg
import reg_shortcomings
import runs

COLUMNS = "benchmark setting method lambda memory seed status accuracy backward_transfer seconds".split()  # noqa: SIM905


def test_every_experiment_under_quick_from_another_directory():
    small = ["--quick", "--experiment", "all", "--epochs", "1", "--workers", "1"]
    second = start_process(ROOT / "activity_reg.py", *small, "--tasks", "2", "--method", "ewc", "SAR")
    output = wait_for_output(
        start_process(ROOT / "reg_shortcomings.py", *small, "--method", "finetune", "ewc")
    ) + wait_for_output(second)
    assert "Warning" not in output and "observed" not in output and "Paper's" not in output
    for script in (activity_reg, reg_shortcomings):
        for name, experiment in script.EXPERIMENTS.items():
            directory = Path("results/quick", script.__name__, name)
            assert (directory / f"{name}.png").read_bytes()[1:4] == b"PNG"
            assert (directory / f"{name}.pdf").read_bytes()[1:4] == b"PDF"
            if experiment.methods:
                assert all(set(COLUMNS) <= set(row) and row["status"] == "ok" for row in read_csv_rows(directory))
                assert all("(quick" in (directory / f"table.{suffix}").read_text() for suffix in ("md", "tex"))
    figure2 = {
        (r["method"], r["setting"]): float(r["accuracy"])
        for r in read_csv_rows("results/quick/reg_shortcomings/figure2")
    }
    assert figure2["ewc", "task-label"] > 0.6 and figure2["finetune", "disjoint"] < 0.5
    assert all(float(row["accuracy"]) > 0.6 for row in read_csv_rows("results/quick/activity_reg/table1"))
    assert [path.name for path in Path().iterdir()] == ["results"]


def test_the_expert_can_be_drawn_beside_the_others():
    flags = ["--quick", "--epochs", "1", "--tasks", "2", "--method", "expert", "lwf"]
    activity_reg.main(flags)
    assert [row["backward_transfer"] == "" for row in read_csv_rows("results/quick/activity_reg/table1")] == [
        True,
        False,
    ]
    assert Path("results/quick/activity_reg/table1/table1.png").exists()


def test_a_memory_size_that_was_not_tuned_takes_the_nearest_one_s_lambda():
    experiment = replace(activity_reg.EXPERIMENTS["fellowship"], lambdas={"sar": {10: 5, 200: 100}})
    plan = runs.planning.plan.Plan("fellowship", experiment, make_plan(activity_reg, "fellowship").request)
    assert [plan.make_config("sar", size).lam for size in (1, 10, 50, 150, 200, 999)] == [5, 5, 5, 100, 100, 100]


def test_the_scripts_share_runs_but_show_only_their_own_methods(no_figures):
    small = ["--quick", "--epochs", "1"]
    activity_reg.main([*small, "--experiment", "fellowship", "--memory", "200", "--method", "finetune", "sar"])
    reg_shortcomings.main([*small, "--experiment", "figure2", "--report"])
    assert [row["method"] for row in read_csv_rows("results/quick/reg_shortcomings/figure2")] == ["finetune"]
