"""A table shows exactly what was requested, and destroys nothing."""

import errno
import re
import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from conftest import InMemoryStore, compile_latex, get_exit_message, make_arrays, make_plan, read_csv_rows, read_records
from matplotlib.figure import Figure

import activity_reg
import common
import reg_shortcomings
import runs
from runs.reporting.tables import format_article_table, make_tables
from runs.reporting.writer import write_report

DIRECTORY = Path("results/activity_reg/custom")
TINY = "--quick --tasks 2 --epochs 1"


def read_files(directory, pattern="*.*"):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).glob(pattern) if path.is_file()}


@pytest.fixture
def figure_texts(monkeypatch):
    """The title and the legend of the last figure of each kind. Nothing is rendered."""
    texts = {}

    def savefig(figure, file, format, metadata):
        legend = [text.get_text() for legend in figure.legends for text in legend.texts]
        texts[format] = figure.get_suptitle().replace("\n", " "), legend

    monkeypatch.setattr(Figure, "savefig", savefig)
    return texts


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--epochs 1", "small_epochs-1_"),
        ("--lr 0.01", "small_epochs-2_lr-0.01_"),
        ("--quick --out results --epochs 1", "small_quick_epochs-1_"),
        ("--data other.npz", "other_epochs-2_"),
        ("--data b/small.npz", "small_epochs-2_"),
        ("--split permute", "small_epochs-2_"),
        ("--optimizer adam", "small_epochs-2_optimizer-adam_"),
    ],
)
def test_another_protocol_takes_the_default_paths_and_the_first_survives(run_cli, flags, name):
    Path("b").mkdir()
    for path in ("other.npz", "b/small.npz"):
        np.savez(path, **make_arrays(seed=1))
    run_cli("--method", "si", "--tune", "1")
    first, directories = read_files(DIRECTORY), set(DIRECTORY.iterdir())
    assert Path("tuning.md") in first
    assert [row["method"] for row in run_cli("--method", "finetune", *flags.split())] == ["finetune"]
    (new,) = set(DIRECTORY.iterdir()) - directories
    assert (
        new.name.startswith(name)
        and read_files(new) == read_files(DIRECTORY)
        and not (DIRECTORY / "tuning.md").exists()
    )
    assert first in [read_files(directory) for directory in directories if directory.is_dir()]


def test_a_refused_command_writes_nothing(no_figures):
    for flags in ("--quick --report", "--quick --memory 9999"):
        assert get_exit_message(activity_reg.main, *flags.split()) and not list(Path().iterdir())
    activity_reg.run(f"{TINY} --method sar ewc")
    before = read_files("results", "**/*")
    assert "No records" in get_exit_message(activity_reg.main, "--quick", "--report")
    assert read_files("results", "**/*") == before


def test_report_shows_the_data_that_was_named(run_cli, monkeypatch):
    for seed, directory in enumerate("ab"):
        Path(directory).mkdir()
        np.savez(f"{directory}/data.npz", **make_arrays(seed=seed))
    a, b = (run_cli("--method", "finetune", "--data", f"{directory}/data.npz") for directory in "ab")
    assert run_cli("--report", "--data", "a/data.npz") == a != b

    monkeypatch.setitem(common.DATASETS, "mnist", lambda directory: runs.read_data(directory / "data.npz"))
    a, b = (activity_reg.run(f"--method finetune --epochs 1 --data-dir {directory}") for directory in "ab")
    assert activity_reg.run("--report --epochs 1 --data-dir a") == a != b


def test_a_title_reports_what_the_flags_changed(figure_texts):
    activity_reg.run(f"{TINY} --method ewc dar --memory 5 --lambda 0")
    scale = "quick, on permuted-mnist-sample, tasks 2, epochs 1, memory 5"
    assert figure_texts["png"] == (f"Table 1: permuted MNIST ({scale}) DAR, λ = 0; EWC, λ = 0; 1 seed", ["EWC", "DAR"])
    assert figure_texts["pdf"][0].startswith(scale)
    table = Path("results/quick/activity_reg/table1/table.md").read_text()
    assert f"({scale})" in table and "λ = 0, τ = 5, memory = 5" in table


FEW = "--tasks 2 --epochs 1 --batch-size 20000 --network linear"


def test_a_verdict_compares_only_like_runs(shell, no_figures):
    def verdict():
        lines = Path("results/activity_reg/table1/claims.md").read_text().splitlines()
        return next(line for line in lines if "DAR beats GEM" in line)

    activity_reg.run(f"{FEW} --method gem")
    activity_reg.run(f"{FEW} --method dar --memory 2")
    assert "not run" in verdict() and len(read_csv_rows("results/activity_reg/table1")) == 1
    activity_reg.run(f"{FEW} --method gem --memory 2")
    assert "observed" in verdict()


def test_a_curve_holds_only_the_runs_of_its_own_command(figure_texts):
    activity_reg.run(f"{TINY} --experiment figure1 --method sar --memory 100 --lambda 0.001")
    activity_reg.run(f"{TINY} --experiment figure1 --method sar")
    shown = [(row["memory"], row["lambda"]) for row in read_csv_rows("results/quick/activity_reg/figure1")]
    assert shown == [("20", "100"), ("50", "100"), ("200", "100")] and "0.001" not in str(figure_texts)


@pytest.mark.parametrize("flags", ["--lambda 77 --memory 9", "--lambda 77", "--method gem", "--tune", "--lr 0.5"])
def test_report_refuses_what_was_never_run(run_cli, flags):
    shown = run_cli("--method", "finetune", "ewc", "sar")
    assert run_cli("--report") == shown
    assert "No records" in get_exit_message(lambda flags: run_cli("--report", *flags), *flags.split())


def test_a_mean_is_of_the_seeds_that_finished():
    plan = make_plan(activity_reg, "table1")
    results = [common.Result(matrix=[[0.728]]), common.Result(matrix=[[0.734]]), common.Result("diverged")]
    store = InMemoryStore(
        plan, {plan.make_config("sar", "joint", seed=seed): result for seed, result in enumerate(results)}
    )
    _, (row,) = make_tables(runs.ExperimentResults(plan, store))["table"]
    assert row["Accuracy"] == "0.731 ± 0.004 (1 of 3 diverged)" and np.isnan(results[2].accuracy)


@pytest.mark.parametrize("flags", [{}, {"quick": True}, {"overrides": {"epochs": 1}}])
def test_the_paper_s_figure_stands_only_beside_its_own_experiment_and_quick_has_no_verdicts(flags):
    found = make_tables(make_fake_results(activity_reg, "table1", 1, **flags))
    assert any(row["Paper's accuracy"] for row in found["table"][1]) == (not flags)
    assert ("claims" in found) == ("quick" not in flags)


def test_every_setting_is_in_the_caption_and_the_csv(no_figures):
    activity_reg.run("--quick --tasks 2 --method ewc --lr 0.01 --momentum 0.5")
    directory = Path("results/quick/activity_reg/table1")
    assert "lr 0.01, momentum 0.5" in (directory / "table.md").read_text().splitlines()[0]
    (row,) = read_csv_rows(directory)
    assert {field.name for field in fields(common.Config)} - set(row) == {"lam", "own"}
    assert (row["lambda"], row["lr"], row["batch_size"], row["optimizer"]) == ("100", "0.01", "128", "sgd")


def test_a_figure_reports_diverged_only_of_its_own_runs(figure_texts):
    noise = f"{TINY} --experiment noise --label-noise 0 --method ewc dar"
    activity_reg.run(f"{noise} --lambda 1e20")
    assert "Diverged: DAR" in figure_texts["png"][0]
    activity_reg.run(noise)
    assert "Diverged" not in figure_texts["png"][0]


def test_a_user_s_method_is_drawn_with_the_paper_s(figure_texts):
    class Mine(common.Finetune):
        pass

    activity_reg.run(f"{TINY} --experiment figure1 --method _mine sar --memory 20", {"_mine": Mine})
    assert figure_texts["png"][1] == ["SAR", "_mine"]


def test_extras_get_a_figure_of_their_own_when_requested(figure_texts):
    extras = Path("results/quick/activity_reg/table1/table1-extras.png")
    activity_reg.run(f"{TINY} --method sar replay")
    assert extras.exists() and figure_texts["png"][1] == ["Replay", "SAR"]
    activity_reg.run(f"{TINY} --method sar")
    assert not extras.exists() and figure_texts["png"][1] == ["SAR"] and len(read_csv_rows(extras.parent)) == 1


def test_the_terminal_shows_what_was_judged_and_counts_the_rest(no_figures, capsys):
    activity_reg.run(f"{FEW} --method sar ewc")
    output = capsys.readouterr().out
    claims = len(activity_reg.TABLE1.claims)
    assert "SAR beats EWC" in output and "not run" not in output
    assert f"{claims - 1} of {claims} claims need other runs" in output


def make_fake_results(script, name, seeds, **request):
    """Return results with a record of every requested run."""
    plan = make_plan(script, name, seeds=range(seeds), **request)
    result = common.Result(matrix=[[0.9, 0.1], [0.8, 0.9]], curve=[[0, 0.1, 0.1], [1, 0.9, 0.1]], floats=179_220)
    result = replace(result, confusion=np.eye(10, dtype=int).tolist(), classes=[5, 5])
    return runs.ExperimentResults(
        plan, InMemoryStore(plan, dict.fromkeys(runs.planning.tuning.list_possible_runs(plan), result))
    )


def test_a_table_reads_no_record_but_its_own(run_cli, monkeypatch):
    run_cli("--method", "sar", "--lambda", "3", "--seeds", "0", "1")
    (row,) = run_cli("--method", "sar")
    read, read_record = [], runs.storage.records.read_record
    monkeypatch.setattr(runs.storage.store, "read_record", lambda path: read.append(path.stem) or read_record(path))
    run_cli("--method", "sar")
    assert read == [row["run"]]


def test_a_report_file_that_cannot_be_replaced_stops_no_training(run_cli, monkeypatch):
    rename = Path.replace

    def locked(path, target):
        if target == DIRECTORY / "results.csv":
            raise PermissionError(errno.EACCES, "Access is denied", str(path), None, str(target))
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", locked)
    message = get_exit_message(lambda flags: run_cli(*flags), "--method", "si", "sar", "ewc")
    assert f"{DIRECTORY / 'results.csv'}: Access is denied. Close" in message and "space" not in message
    assert len(read_records()) == 3 and "SAR" in (DIRECTORY / "table.md").read_text()


@pytest.mark.parametrize("name", ["table1", "table2", "table2-small"])
@pytest.mark.parametrize(("methods", "times"), [(["sar"], 0), (["sar", "vcl-coreset"], 1), (["vcl", "vcl-coreset"], 1)])
def test_a_caption_remarks_on_vcl_once_and_only_above_its_rows(name, methods, times):
    caption, _ = make_tables(make_fake_results(activity_reg, name, 1, requested_methods=methods))["table"]
    assert caption.count("Nguyen et al.") == times
    assert ("tuned on table2-small" in caption) == (name == "table2")


@pytest.mark.parametrize(("parent", "times"), [("sar", 0), ("vcl", 1), ("vcl-coreset", 1)])
def test_a_user_s_subclass_gets_its_parent_s_remark(parent, times):
    class Mine(activity_reg.METHODS[parent]):
        pass

    results = make_fake_results(activity_reg, "table1", 1, custom_methods={"mine": Mine}, requested_methods=("mine",))
    caption, (row,) = make_tables(results)["table"]
    assert (row["Method"], caption.count("Nguyen et al.")) == ("mine", times)


def test_latex_has_the_paper_s_columns_and_a_label():
    results = make_fake_results(activity_reg, "table1", 2)
    table = format_article_table(results, "table", *make_tables(results)["table"])
    assert r"\caption{Permuted MNIST." in table and r"\label{tab:table1}" in table and "Seeds: 2." in table
    header = re.findall(r"raggedright (.*?) *[&\\]", table.split(r"\hline")[1])
    assert header == ["Method", "Memory type", "Memory size", "Parameters", "Accuracy"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_fits_a_plain_article(no_figures):
    for name in ("table1", "figure2", "diagnosis", "partial"):
        results = make_fake_results(activity_reg if name == "table1" else reg_shortcomings, name, 2)
        write_report(results, Path(name))
    compile_latex(Path().glob("*/*.tex"))


def test_error_bars_span_one_standard_deviation_in_view_and_clear_of_each_other():
    figure = Figure(dpi=72)
    ax = figure.subplots()
    for method, shift in (("ewc", -2), ("sar", 2)):
        runs.draw_error_bars(ax, method, [10, 50], [[0.2, 0.4, 0.6], [0.5]], shift)
    np.testing.assert_allclose(ax.collections[0].get_segments(), [[[10, 0.2], [10, 0.6]], [[50, 0.5], [50, 0.5]]])
    assert ax.viewLim.contains(10, 0.2) and ax.viewLim.contains(50, 0.6)
    left, right = (line.get_transform().transform(line.get_xydata()) for line in ax.lines)
    np.testing.assert_allclose(right - left, [[4, 0], [4, 0]])


@pytest.fixture
def figures(monkeypatch):
    """Each figure that would be saved."""
    found = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: found.append(figure))
    return found


@pytest.mark.parametrize(
    ("flags", "panels", "scored"),
    [("figure5", 2, 0), ("figure6", 3, 2), ("figure6 --method si", 2, 1), ("figure6 --method expert", 3, 2)],
)
def test_a_small_figure_names_its_run_and_its_classes_and_has_a_control(figures, flags, panels, scored):
    reg_shortcomings.run(f"--experiment {flags} --epochs 1 --seeds 0 1")
    titles = [ax.get_title() for ax in figures[-1].axes]
    assert "the median of 2 seeds" in figures[-1].get_suptitle() and len(titles) == panels
    assert sum("No label" in title for title in titles) == scored and ("The expert" in titles[-1]) == (panels == 3)
    assert all(re.match(r"\w+ (cats|dogs)|Q\d", text.get_text()) for text in figures[-1].legends[0].texts)


def test_figure_2_has_a_row_for_the_single_head_models_with_the_task_label(figures):
    single_head, heads = reg_shortcomings.run("--quick --experiment figure2 --method ewc --epochs 1 --network linear")
    curves = single_head.result.curve, single_head.result.curve_with_label, heads.result.curve
    for ax, curve in zip(figures[-1].axes[1::2], curves, strict=True):
        assert ax.lines[0].get_ydata().tolist() == [point[1] for point in curve]
