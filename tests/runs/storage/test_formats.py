"""What the releases stored. tests/release holds their flags, and files that they wrote:

format 1   --data small.npz --epochs 2 --method sar ewc vcl halved    (halved is a user's own)
           the same with --method sar --batch-size 50, which leaves a last batch of 10
           QUICK --method sar
format 2   QUICK --network linear --method sar ewc halved, and --method sar --batch-size 256
format 3   QUICK --network linear --seeds 3 --method sar, and --method si --optimizer adam
           reg_shortcomings.py FIGURE6
format 4   QUICK --seeds 4, with SAR, and with custom methods, custom networks and edits of the script
format 5   QUICK --network linear --seeds 5: sar and vcl from the shell, si and latest from a program; and with
           --seeds 6, sar from an edited script

The checkpoints are of runs that were stopped in their last task.
"""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, get_exit_message, read_records

import activity_reg
import common
import reg_shortcomings
import runs

QUICK = "--quick --tasks 3 --epochs 1 --memory 3 --out results"
FIGURE6 = "--experiment figure6 --epochs 2 --seeds 3 --method kfac --lambda 1 --setting task-label"
RELEASE = ROOT / "tests" / "release"
COLUMNS = (
    "benchmark,setting,method,lambda,memory,seed,status,accuracy,backward_transfer,forward_transfer,seconds,floats,"
    "label_noise,temperature,memory_batch,tasks,epochs,network,scale,run,"
)


@pytest.mark.parametrize("script", [activity_reg, reg_shortcomings])
def test_every_flag_is_there_with_its_choices(script):
    parser = script.parser()
    for flag, choices in json.loads((RELEASE / "flags.json").read_text())[script.__name__].items():
        assert re.search(rf"{flag}\b(?!-)", parser.format_help())
        for choice in choices:
            assert choice in str(runs.parse_args(parser, [flag, choice]))


def test_its_records_open_whole():
    for path, record in zip(sorted(RELEASE.glob("records/*.json")), read_records(RELEASE), strict=True):
        stored, opened = json.loads(path.read_text()), json.loads(json.dumps(dataclasses.asdict(record)))
        assert all(stored.pop(part).items() <= opened.pop(part).items() for part in ("config", "result"))
        assert stored.items() <= opened.items()


def test_its_records_are_served_only_for_runs_that_would_not_differ(run_cli, trained_configs, monkeypatch):
    shutil.copytree(RELEASE / "records", "results/records")
    stored = {path: path.read_bytes() for path in Path("results/records").iterdir()}
    assert "No records" in get_exit_message(
        lambda flags: run_cli(*flags), "--report"
    )  # our networks now subtract the background

    data = dataclasses.replace(runs.read_data("small.npz"), background=0)
    monkeypatch.setitem(common.DATASETS, "small.npz", lambda directory: data)
    assert "No records" in get_exit_message(
        lambda flags: run_cli(*flags), "--report", "--batch-size", "50", "--lambda", "10"
    )
    run_cli("--method", "ewc", "--lambda", "100")
    run_cli("--method", "sar", "vcl", "--lambda", "10")
    (row,) = run_cli("--method", "sar", "--batch-size", "50", "--lambda", "10")
    assert [(c.method, c.corrections) for c in trained_configs] == [("vcl", "variance 1e-6"), ("sar", "last batch")]
    assert Path(f"results/records/{row['run']}.json") not in stored
    assert all(path.read_bytes() == content for path, content in stored.items())
    assert Path("results/activity_reg/custom/results.csv").read_text().startswith(COLUMNS)


RUNS = [  # the format, the script and its flags
    (1, activity_reg, f"{QUICK} --method sar"),
    (2, activity_reg, f"{QUICK} --network linear --method sar"),
    (2, activity_reg, f"{QUICK} --network linear --method ewc"),
    (3, activity_reg, f"{QUICK} --network linear --seeds 3 --method sar"),
    (3, activity_reg, f"{QUICK} --network linear --seeds 3 --method si --optimizer adam"),
    (3, reg_shortcomings, FIGURE6),
    (4, activity_reg, f"{QUICK} --network linear --seeds 4 --method sar"),
    (5, activity_reg, f"{QUICK} --network linear --seeds 5 --method sar"),
    (5, activity_reg, f"{QUICK} --network linear --seeds 5 --method vcl"),
]


@pytest.mark.parametrize(
    ("version", "script", "line"), [*RUNS, (2, activity_reg, f"{QUICK} --network linear --method sar --batch-size 256")]
)
def test_unmodified_runs_of_every_format_are_reused(shell, no_figures, trained_configs, version, script, line):
    shutil.copytree(RELEASE / "records", "results/records")
    assert [record.format for record in script.run(line)] == [version] and not trained_configs


@pytest.mark.parametrize(("version", "script", "line"), RUNS)
def test_checkpoints_of_every_format_resume_to_their_weights(shell, no_figures, capsys, version, script, line):
    shutil.copytree(RELEASE / "checkpoints", "results/checkpoints")
    (record,) = script.run(line)
    assert f"after task {record.config.tasks - 1}" in capsys.readouterr().out
    weights = f"weights/{record.name}.pt"
    torch.testing.assert_close(torch.load(f"results/{weights}"), torch.load(RELEASE / weights), atol=1e-3, rtol=0)


def test_a_program_resumes_its_checkpoint_of_a_built_in_method(no_figures, capsys):
    shutil.copytree(RELEASE / "checkpoints", "results/checkpoints")
    (record,) = activity_reg.run(f"{QUICK} --network linear --seeds 5 --method si --resume")
    assert "after task 2" in capsys.readouterr().out
    weights = f"weights/{record.name}.pt"
    torch.testing.assert_close(torch.load(f"results/{weights}"), torch.load(RELEASE / weights), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        (4, "--seeds 4 --method latest --network linear"),
        (4, "--seeds 4 --method ewc --network function"),
        (5, "--seeds 5 --method latest --network linear"),
        (5, "--seeds 6 --method sar --network linear"),
    ],
)
def test_report_shows_older_runs_of_custom_code_and_names_their_origin(no_figures, version, flags):
    shutil.copytree(RELEASE / "records", "results/records")
    if "--seeds 6" in flags:  # an unmodified run would be preferred
        for record in filter(lambda record: not record.config.source.startswith("edit-"), read_records()):
            Path(f"results/records/{record.name}.json").unlink()
    methods, networks = {"latest": type("Latest", (activity_reg.SAR,), {})}, {"function": common.build_bottleneck}
    (record,) = activity_reg.run(f"{QUICK} {flags} --report", methods, networks)
    assert record.format == version and "on other code" in Path("results/activity_reg/table1/table.md").read_text()


def test_stored_weights_fit_the_network_of_their_record(run_cli):
    paths = list(RELEASE.glob("weights/*.pt"))
    datasets = {"small": runs.read_data("small.npz"), "mnist-sample": common.bundled("mnist", 100, 100)}
    datasets["toy-pets"] = reg_shortcomings.make_pets_dataset()
    for path in paths:
        config = runs.read_record(RELEASE / "records" / f"{path.stem}.json").config
        data = datasets[config.datasets[0]]
        net = common.make_network(config, common.make_tasks(config, [data]))
        (activity_reg.GaussianMLP(net) if config.method == "vcl" else net).load_state_dict(torch.load(path))
    assert len(paths) == 13


def test_editing_a_default_renames_no_run(monkeypatch):
    assert runs.storage.records.NAMING_DEFAULTS.keys() == vars(common.Config()).keys()
    monkeypatch.setattr(common.Config, "epochs", 2)
    assert all(read_records(RELEASE))


def replace_config_class(monkeypatch, removed_field="", **added_defaults):
    """Give the records a Config without `removed_field`, and with the fields of `added_defaults`."""
    defaults = {name: value for name, value in vars(common.Config()).items() if name != removed_field}
    fields = [(name, object, value) for name, value in (defaults | added_defaults).items()]
    config_class = dataclasses.make_dataclass("Config", fields, frozen=True)
    monkeypatch.setattr(runs.storage.records, "Config", config_class)
    return config_class


@pytest.mark.parametrize("stored", [{"gamma": 1.0}, {"gamma": 3.0}, {"optimizer": "rmsprop"}])
@pytest.mark.parametrize("later_config", [{"gamma": 3.0}, {"removed_field": "xi"}, None])
def test_a_record_opens_whatever_config_now_is(monkeypatch, stored, later_config):
    config = replace_config_class(monkeypatch, **{name: 1.0 for name in stored if name == "gamma"})(xi=0.5, **stored)
    record = runs.Record(config, "data", "table1", [], "", {}, common.Result(matrix=[[0.9]]))
    runs.storage.store.RecordStore(Path("results")).add(record, {})

    monkeypatch.setattr(runs.storage.records, "Config", common.Config)
    if later_config:
        replace_config_class(monkeypatch, **later_config)
    (opened,) = read_records()
    assert (opened.name, vars(opened.config), opened.result) == (record.name, vars(config), record.result)


def test_a_record_under_the_name_of_another_run_is_damaged():
    first, second, *_ = RELEASE.glob("records/*.json")
    assert runs.read_record(shutil.copy(first, second.name)) is None
