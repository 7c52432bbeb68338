"""Any setting as an experiment's axis, or as a grid of --tune."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import get_exit_message, read_csv_rows, read_records
from matplotlib.figure import Figure
from torch import nn

import activity_reg
import common
import reg_shortcomings
import runs

DIRECTORY = Path("results/activity_reg/custom")
SWEEP = Path("results/quick/activity_reg/sweep")


class Weighted(activity_reg.SAR):
    defaults = {"beta": 1.0, "mode": "plain", "clip": False}


class ReadsLambda(activity_reg.GEM):
    def loss(self, x, y, task):
        return self.config.lam * super().loss(x, y, task)


class DeclaresUses(activity_reg.GEM):
    uses = ("memory",)


METHODS = {"weighted": Weighted, "reads": ReadsLambda, "declares": DeclaresUses}


def run_script(flags, **options):
    return activity_reg.run(f"--data small.npz --epochs 2 {flags}", METHODS, **options)


def get_error(flags):
    return get_exit_message(lambda argv: activity_reg.main(argv, METHODS), "--data", "small.npz", *flags.split())


@pytest.fixture
def run_sweep(monkeypatch, stub_training):
    """Run a copy of the block TEMPERATURE with another axis. Return its records and the axes of its figure."""

    def run_experiment(axis, values, flags="--method weighted"):
        experiment = replace(activity_reg.TEMPERATURE, axis=axis, values=values, claims=())
        monkeypatch.setitem(activity_reg.EXPERIMENTS, "sweep", experiment)
        drawn = []
        monkeypatch.setattr(runs.reporting.figures, "render_figures", lambda results: drawn.append(results) or {})
        stub_training(
            lambda config: 0.5 + values.index(value) / 10 if (value := getattr(config, axis, 0)) in values else 0.4
        )
        records = activity_reg.run(f"--quick --experiment sweep {flags}", METHODS)
        experiment.draw(drawn[-1], figure := Figure())
        return records, figure.axes[0]

    return run_experiment


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("beta", (0, 0.5, 2)),
        ("mode", ("plain", "hard")),
        ("clip", (False, True)),
        ("network", ("mlp", "linear")),
        ("optimizer", ("sgd", "adam")),
        ("lr", (0.01, 0.1)),
        ("xi", (0.1, 1)),
    ],
)
def test_each_value_on_the_axis_is_one_run_one_row_and_one_point(run_sweep, axis, values):
    records, ax = run_sweep(axis, values)
    assert len({record.name for record in records}) == len(values)
    assert [label.get_text() for label in ax.get_xticklabels()] == [str(value) for value in values]
    assert sorted(ax.lines[0].get_ydata()) == sorted({record.result.accuracy for record in records})
    assert sorted(row[axis] for row in read_csv_rows(SWEEP)) == sorted(map(str, values))
    table = (SWEEP / "table.md").read_text()
    assert all(f"{axis} = {value}" in table for value in values)


@pytest.mark.parametrize(("axis", "values"), [("beta", (1, 2)), ("mode", ("a", "b")), ("memory", (5, 10))])
def test_a_method_without_the_axis_is_one_run_and_has_no_markers(run_sweep, axis, values):
    records, ax = run_sweep(axis, values, "--method weighted ewc")
    assert [record.config.method for record in records].count("ewc") == 1
    assert {line.get_label(): bool(line.get_marker()) for line in ax.lines} == {"EWC": False, "weighted": True}


def test_a_flag_selects_one_value_on_the_axis(run_sweep):
    (record,), ax = run_sweep("beta", (1, 2), "--method weighted --set beta=3")
    assert record.config.beta == 3 and list(ax.get_xticks()) == [3]


@pytest.mark.parametrize(("axis", "values"), [("betta", (1, 2)), ("seed", (1, 2)), ("datasets", (1, 2)), ("beta", ())])
def test_an_axis_that_cannot_be_swept_is_refused(run_sweep, axis, values):
    with pytest.raises(common.InputError, match=axis):
        run_sweep(axis, values)


def test_the_product_of_the_grids_is_tried_on_validation_data(stub_training, trained_configs):
    best = {"lam": 2, "beta": 0.5, "mode": "hard", "clip": True}

    def get_score(config):  # the test set prefers the opposite
        matches = sum(getattr(config, name) == value for name, value in best.items())
        return matches / 10 if config.score_on == "validation" else 1 - matches / 10

    stub_training(get_score)
    (record,) = run_script("--method weighted --tune 1 2 4 beta=0,0.5 mode=plain,hard --tune clip=true,false")
    assert {name: getattr(record.config, name) for name in best} == best
    assert [config.score_on for config in trained_configs] == ["validation"] * 24 + ["test"]
    table = (DIRECTORY / "table.md").read_text()
    assert all(text in table for text in ("λ = 2 (tuned)", "beta = 0.5 (tuned, at the", "hard (tuned)", "True (tuned)"))
    assert len(set(re.findall(r"λ = [^|]*\w", (DIRECTORY / "tuning.md").read_text()))) == 24


def test_each_method_is_tuned_on_the_settings_that_it_reads(stub_training, trained_configs, capsys):
    stub_training(lambda config: 0.5)
    run_script("--method sar ewc finetune --lambda 3 --tune temperature=1,2 memory=4,8 fisher_samples=5,6,7")
    trials = [config.method for config in trained_configs if config.score_on == "validation"]
    log = capsys.readouterr().out
    assert sorted(trials) == ["ewc"] * 3 + ["sar"] * 4 and "Nothing to tune for finetune" in log
    assert "SAR, λ = 3, memory = 8, temperature = 1.0, seed 0" in log


def test_fields_of_the_protocol_are_tuned_for_each_method(stub_training):
    stub_training(lambda config: 0.5 + 0.1 * ((config.optimizer == "adam") == (config.network == "mine")) + config.lr)
    networks = {"mine": lambda shape, outputs: nn.Sequential(nn.Flatten(), nn.Linear(36, outputs))}
    (record,) = run_script("--method finetune --tune optimizer=sgd,adam network=mine lr=0.01,0.02", networks=networks)
    assert (record.config.optimizer, record.config.network, record.config.lr) == ("adam", "mine", 0.02)
    assert "optimizer = adam (tuned)" in (DIRECTORY / "table.md").read_text()
    assert "optimizer = sgd" in (DIRECTORY / "tuning.md").read_text()


def test_a_subclass_is_tuned_unless_its_own_uses_lacks_lambda(stub_training, capsys):
    stub_training(lambda config: 0.5 + 0.1 * (config.lam == 3))
    records = {record.config.method: record for record in run_script("--method reads declares --tune")}
    assert records["reads"].config.lam == 3 and "λ = 3 (tuned)" in (DIRECTORY / "table.md").read_text()
    assert "Nothing to tune for declares" in capsys.readouterr().out


def test_named_and_bare_values_of_lambda_are_the_same_runs(stub_training, trained_configs, run_cli):
    stub_training(lambda config: 0.5)
    for grid in (["1", "2"], ["lam=2,1"], ["lambda=1.0,2"], ["1,2"]):
        run_cli("--method", "sar", "--tune", *grid)
    assert len(trained_configs) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--method weighted --tune lam={','.join(map(str, range(50)))} beta={','.join(map(str, range(21)))}", "1,050"),
        ("--method sar --tune beta=1,2", "beta"),
        ("--method ewc --tune temperature=1,2", "temperature"),
        ("--method weighted --tune beta=1,2 --set beta=3", "beta"),
        ("--method weighted --tune beta=1 2", "no name"),
        ("--method weighted --tune beta", "no values"),
        ("--method weighted --tune beta=1,", "no value"),
        ("--method sar --tune lr=0.1,fast", "'fast'"),
        ("--method sar --tune --lambda 1", "lam"),
        ("--method sar --tune tasks=2,3", "tasks"),
        ("--method sar --tune held_out=0.1,0.2", "held_out"),
        ("--method sar --tune network=absent,mlp", "absent"),
        ("--method sar --tune optimizer=sgd,lion", "lion"),
        ("--method vcl-coreset --tune memory=2,5000", "5000"),
    ],
)
def test_a_bad_grid_is_refused_before_any_training(small_npz, flags, cause):
    assert cause in get_error(flags) and not read_records()


def test_the_axis_is_not_tuned():
    with pytest.raises(common.InputError, match="axis"):
        activity_reg.run("--quick --experiment temperature --tune temperature=1,2")


def test_each_data_set_has_its_label_and_a_directory_that_is_kept(stub_training, capsys):
    stub_training(lambda config: 0.5)
    for name in ("a_1", "b"):
        Path("small.npz").copy(f"{name}.npz")
        activity_reg.run(f"--dataset {name}.npz --method sar")
    tables = [Path(path, "table.tex").read_text() for path in re.findall(r"but not (.*)", capsys.readouterr().out)]
    assert [re.search(r"label\{(.*?)\}", table)[1] for table in tables] == ["tab:custom-a-1", "tab:custom-b"]


def test_a_custom_style_depends_only_on_the_name():
    names = ["mine", "latest", "balanced", "DER++", "sar-2"]
    styles = [runs.get_style(name)[1:] for name in names]
    assert len(set(styles)) == len(names) and styles[0] == ("#6fba1c", "H")  # in every process


def test_select_memory_decides_what_is_stored(small_npz):
    class FirstSamples(activity_reg.SAR):
        def select_memory(self, task):
            return [0, 2]

        def end(self, task):
            super().end(task)
            stored.append(self.memories[-1][0].equal(common.as_floats(task.permuted(task.x[[0, 2]]))))

    stored = []
    activity_reg.run("--data small.npz --split permute --tasks 2 --epochs 1 --method first", {"first": FirstSamples})
    assert stored == [True, True]


@pytest.mark.parametrize("script", [activity_reg, reg_shortcomings])
@pytest.mark.parametrize(("name", "standard_name"), runs.cli.parser.SETTING_NAMES.items())
def test_the_standard_flags_are_aliases(script, name, standard_name):
    data_flag = "--data" if script is activity_reg else "--datasets"
    ours = script.parser().parse_args(f"--setting {name} {data_flag} a --seeds 3 --out b".split())
    assert script.parser().parse_args(f"--setting {standard_name} --dataset a --seed 3 --output-dir b".split()) == ours


def test_help_has_the_default_experiments_values():
    for script, expected in ((activity_reg, "table1: 0.05; vcl 0.001"), (reg_shortcomings, "figure2: 0.01)")):
        text = " ".join(script.parser().format_help().split())
        assert f"the learning rate (default in {expected}" in text and "--seeds 5 is the one seed 5" in text
