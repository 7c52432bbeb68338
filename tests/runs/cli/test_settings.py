"""--set, a method's own settings, the field's usual numbers, and a user's method against the others."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, build_method, make_arrays, read_csv_rows, read_records, start_process, train, wait_for_output
from matplotlib.figure import Figure
from scipy import stats

import activity_reg
import common
import reg_shortcomings
import runs
from common import InputError, Result

SMALL = "--data small.npz --epochs 2"
DIRECTORY = Path("results/activity_reg/custom")


class Scaled(common.Finetune):
    defaults = {"lam": 0.002, "beta": 1.0, "steps": 1, "kind": "plain", "loud": False, "scale": 3}

    def descend(self, gradient):
        return super().descend(self.config.beta * gradient)


class Child(Scaled):
    defaults = {"beta": 0.5, "lr": 0.1}


def run_script(flags):
    return activity_reg.run(f"{SMALL} {flags}", {"DER++": Scaled, "Child": Child})


def test_set_reaches_the_papers_settings_and_equals_the_flag(run_cli, trained_configs):
    run_script(
        "--method ewc si --set fisher_samples=7 fisher-labels=model --set xi=0.5 implicit=False lambda=3 tasks=2"
    )
    ewc, si = trained_configs
    assert (ewc.fisher_samples, ewc.fisher_labels, ewc.implicit, ewc.lam, ewc.tasks) == (7, "model", False, 3, 2)
    assert (si.xi, si.implicit) == (0.5, False) and "xi 0.5" in (DIRECTORY / "table.md").read_text()
    assert run_script("--method sar --set lr=0.1 setting=joint") == run_script("--method sar --lr 0.1 --setting joint")
    (record,) = reg_shortcomings.run("--experiment figure5 --seeds 0 --epochs 1 --set implicit=true label_noise=0.1")
    assert record.config.implicit and record.config.label_noise == 0.1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--set fisher_sample=5", "Did you mean fisher_samples?"),
        ("--set Xi=5", "Did you mean xi?"),
        ("--set betta=5", "Did you mean beta?"),
        ("--set beta=5 --method sar", "setting beta"),
        ("--set score_on=validation", "has a setting score_on"),
        ("--set seed=1", "has a setting seed"),
        ("--set xi", "Write xi=VALUE"),
        ("--set xi=0", "above 0"),
        ("--set fisher_samples=0", "at least 1"),
        ("--set fisher_samples=1.5", "whole number"),
        ("--set fisher_labels=empirical", "'true' or 'model'"),
        ("--set implicit=maybe", "true or false"),
        ("--set held_out=1", "below 1"),
        ("--set beta=nan", "give a number"),
        ("--set steps=0.5", "whole number"),
        ("--set network=vgg", "There is no network"),
        ("--set lr=0.1 --lr 0.2", "Keep one"),
        ("--set lam=1 --tune", "Keep one"),
    ],
)
def test_a_wrong_name_type_or_range_is_refused(run_cli, trained_configs, flags, cause):
    with pytest.raises(InputError) as caught:
        run_script(flags)
    assert cause in str(caught.value) and not trained_configs


@pytest.mark.parametrize(("defaults", "cause"), [({"lambda": 1}, "λ is lam"), ({"sizes": [1]}, "a number")])
def test_a_setting_that_cannot_name_a_run_is_refused(run_cli, defaults, cause):
    with pytest.raises(InputError, match=cause):
        activity_reg.run(SMALL, {"mine": type("Mine", (Scaled,), {"defaults": defaults})})


def test_a_new_field_and_its_flag_take_effect_with_no_third_edit(run_cli):
    for package in ("cl_utils", "runs"):
        shutil.copytree(ROOT / package, package)
    edits = {
        "common.py": ("    xi: float = 0.1", "    gamma: float = 1.0\n    xi: float = 0.1"),
        "activity_reg.py": ('    add("--tasks"', '    add("--gamma", type=float)\n    add("--tasks"'),
    }
    for name, (old, new) in edits.items():
        text = (ROOT / name).read_text().replace(old, new).replace("lam * penalty", "gamma * penalty")
        Path(name).write_text(text)
    lines = [f"{SMALL} --method sar gem {flag}" for flag in ("", "--gamma 900", "--set gamma=900")]
    program = "import activity_reg, runs\nruns.reporting.figures.render_figures = lambda results: {}\n"
    program += f"for line in {lines}: print('curve', activity_reg.run(line)[1].result.curve)"
    default_result, by_flag, by_set = (
        line for line in wait_for_output(start_process("-c", program)).splitlines() if line.startswith("curve")
    )
    assert default_result != by_flag == by_set and {row["gamma"] for row in read_csv_rows(DIRECTORY)} == {"900.0"}
    assert {record.config.gamma for record in read_records()} == {1, 900}  # with the edit undone


def test_own_settings_name_the_run_and_are_shown(run_cli):
    (default_result,), (changed,) = (
        run_script("--method der++"),
        run_script("--method Der++ --set beta=0.1 loud=true kind=x"),
    )
    assert default_result.name != changed.name and default_result.result.curve != changed.result.curve
    assert changed in read_records() and (changed.config.beta, changed.config.loud) == (0.1, True)
    (row,) = read_csv_rows(DIRECTORY)
    assert (row["method"], row["beta"], row["kind"], row["own_scale"]) == ("DER++", "0.1", "x", "3")
    table = (DIRECTORY / "table.md").read_text()
    assert "| DER++ " in table and "λ = 0.002, beta = 0.1, steps = 1, kind = x, loud = True" in table
    (child,) = run_script("--method child")
    assert (child.config.beta, child.config.steps, child.config.lam, child.config.lr) == (0.5, 1, 0.002, 0.1)
    assert "lr = 0.1" in (DIRECTORY / "table.md").read_text()


def test_the_loop_alone_gives_a_method_its_own_defaults():
    plain = build_method("finetune")
    method = Scaled(build_method("finetune").net, plain.tasks, plain.config)
    assert train(method).matrix == train(plain).matrix
    with pytest.raises(AttributeError, match="Declare"):
        plain.config.beta  # noqa: B018


def test_its_grid_lies_around_its_own_lambda(run_cli, trained_configs):
    run_script("--method DER++ --tune")
    assert [config.lam for config in trained_configs[:-1]] == [0.0002, 0.0006, 0.002, 0.006, 0.02]


def test_the_default_numbers_follow_their_definitions():
    matrix = [[0.8, 0.95, 0.1], [0.9, 0.7, 0.2], [0.5, 0.75, 1.0]]
    assert Result(matrix=matrix).incremental_accuracy == pytest.approx((0.8 + 1.6 / 2 + 2.25 / 3) / 3)
    assert Result(matrix=matrix).forgetting == pytest.approx(((0.9 - 0.5) + (0.7 - 0.75)) / 2)
    for result in (Result(matrix=matrix[-1:]), Result("diverged", matrix[:2])):  # the expert's, and one cut short
        assert result.incremental_accuracy is None and result.forgetting is None


def test_the_default_numbers_are_in_the_csv_and_in_the_tables_of_an_own_comparison(run_cli):
    (record,) = run_script("--method sar")
    (row,) = read_csv_rows(DIRECTORY)
    assert [float(row[f"task_{t}"]) for t in (1, 2, 3)] == record.result.matrix[-1] and row["device"] == "cpu"
    assert float(row["forgetting"]) == record.result.forgetting
    assert float(row["incremental_accuracy"]) == record.result.incremental_accuracy
    for method, shown in (("sar", False), ("DER++", True)):
        activity_reg.run(f"--quick --tasks 2 --epochs 1 --method {method}", {"DER++": Scaled})
        for suffix in ("md", "tex"):
            table = Path(f"results/quick/activity_reg/table1/table.{suffix}").read_text()
            assert ("Forgetting" in table and "Incremental accuracy" in table) == shown
            assert "domain-incremental" in table and "joint" not in table


def test_each_own_method_is_compared_with_each_other_one(run_cli):
    found = run_script("--method DER++ child sar finetune --seeds 0 1 2")
    lines = [line.split("|") for line in (DIRECTORY / "claims.md").read_text().splitlines() if "beats" in line]
    claims = {cells[2].strip(): cells[4].strip() for cells in lines}
    pairs = [f"{one} beats {other}" for one in ("Child", "DER++") for other in ("Finetuning", "SAR")]
    assert set(claims) == {*pairs, "Child beats DER++"}
    mine, sar = ([r.result.accuracy for r in found if r.config.method == name] for name in ("DER++", "sar"))
    low, high = stats.ttest_rel(mine, sar).confidence_interval()
    assert claims["DER++ beats SAR"] == f"{np.mean(np.subtract(mine, sar)):+.4f} [{low:+.4f}, {high:+.4f}]"


def test_the_order_that_a_seed_drew_is_recorded(no_figures):
    content, names = make_arrays(), np.array(["ant", "bee", "cat", "dog", "eel", "fox"])
    np.savez("small.npz", **{key: names[value] if key[0] == "y" else value for key, value in content.items()})
    found = run_script("--method finetune --class-order shuffled --seeds 0 1")
    assert [row["drawn_order"].split() for row in read_csv_rows(DIRECTORY)] == [record.class_order for record in found]
    for record in found:
        for task in common.make_tasks(record.config, [runs.read_data("small.npz")]):
            (position,) = np.flatnonzero((content["x_train"] == task.x[0].numpy()).all((1, 2)))
            assert record.class_order[task.y[0]] == names[content["y_train"][position]]


def test_advice_on_flags_is_for_the_terminal_alone(run_cli, capsys):
    run_script("--method DER++ sar --seeds 0 1")
    assert "--tune" in capsys.readouterr().out
    run_script("--method DER++ sar --seeds 0 1 --tune 1 2")
    assert not any("--" in path.read_text() for path in DIRECTORY.rglob("*.tex"))


@pytest.mark.parametrize("seeds", ["0", "0 1"])
def test_a_figure_reports_what_its_bands_are_and_gives_each_curve_its_own_look(monkeypatch, seeds):
    np.savez("small.npz", **make_arrays())
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    run_script(f"--method DER++ child dar sar --seeds {seeds}")
    assert figures[-1].get_suptitle().endswith("Mean ± 1 s.d. over 2 seeds" if seeds == "0 1" else "1 seed")
    lines = figures[-1].axes[0].lines
    assert len({line.get_color() for line in lines}) == len({line.get_xdata()[0] for line in lines}) == 4
    assert "task-incremental" in figures[-1].axes[0].get_ylabel()


@pytest.mark.parametrize(
    ("flags", "expected"), [("", np.exp(-6)), ("--lr 5", 1e-6), ("--set initial_variance=0.01", 0.01)]
)
def test_the_record_and_the_table_name_the_variance_that_vcl_started_from(run_cli, monkeypatch, flags, expected):
    variances = []
    monkeypatch.setattr(activity_reg.VCL, "step", lambda self, *_: variances.append(float(self.theta[-1].exp())))
    for record in run_script(f"--method vcl vcl-coreset --tasks 1 {flags}"):
        assert record.result.initial_variance == expected == pytest.approx(variances.pop())
    assert (DIRECTORY / "table.md").read_text().count(f"initial variance = {expected:.3g}") == 2
