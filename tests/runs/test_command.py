"""Records, flags and faults."""

import errno
import json
import os
import platform
import re
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import get_exit_message, interrupt_after, make_arrays, read_results

import activity_reg
import common
import reg_shortcomings
import runs
from runs.execution.devices import get_processor_name
from runs.storage.records import FORMAT, make_run_name


def test_finished_runs_are_reused_and_the_other_rows_stay(run_cli, trained_configs, capsys):
    first = run_cli("--method", "finetune", "SAR")
    assert "Reused" not in capsys.readouterr().out
    assert run_cli("--method", "sar") == first and len(trained_configs) == 2
    assert "Reused 2 of 2 runs, made earlier: 2 on cpu (" in capsys.readouterr().out
    assert [row["lambda"] for row in run_cli("--method", "sar", "--lambda", "3")] == ["0.0", "3.0"]
    assert (
        len(run_cli("--method", "finetune", "sar", "--memory", "5")) == 2 and len(trained_configs) == 4
    )  # SAR alone has one
    assert [row["seed"] for row in run_cli("--method", "finetune", "--seeds", "7")] == ["0", "7", "0"]
    assert not list(Path("results/checkpoints").iterdir())


def test_a_changed_setting_or_changed_data_is_another_run(run_cli, trained_configs):
    run_cli("--method", "finetune")
    assert len(run_cli("--method", "finetune", "--lr", "0.01")) == 1
    np.savez("small.npz", **make_arrays(seed=1))
    assert len(run_cli("--method", "finetune")) == 1 and len(trained_configs) == 3
    config = common.Config()
    for field in fields(config):
        value = getattr(config, field.name)
        changed = (*value, ("beta", 1)) if isinstance(value, tuple) else value + type(value)(1)
        changed = next((choice for choice in common.CHOICES.get(field.name, ()) if choice != value), changed)
        other = replace(config, **{field.name: changed})
        assert make_run_name(other, "data") != make_run_name(config, "data")
    assert make_run_name(replace(config, lam=10), "data") == make_run_name(replace(config, lam=10.0), "data")


def test_a_record_names_the_processor(run_cli, monkeypatch):
    listing = Path("cpuinfo")
    assert get_processor_name(listing) == platform.machine()
    listing.write_text("processor\t: 0\nCPU part\t: 0xd0c\n")  # Arm lists no model
    assert get_processor_name(listing) == platform.machine()
    listing.write_text("model\t\t: 85\nmodel name\t: Some CPU @ 2GHz\nstepping\t: 3\n\n" * 2)
    assert get_processor_name(listing) == "Some CPU @ 2GHz"
    monkeypatch.setattr(runs.execution.devices, "get_processor_name", lambda: "Some CPU")
    run_cli("--method", "finetune", "--device", "cpu")
    (path,) = Path("results/records").glob("*.json")
    assert runs.read_record(path).environment["hardware"] == "Some CPU"


def test_a_diverged_run_is_recorded_and_the_others_go_on(run_cli):
    found = run_cli("--method", "dar", "gem", "--lambda", "1e20")
    assert [(row["status"], bool(row["accuracy"])) for row in found] == [("ok", True), ("diverged", False)]
    assert "diverged" in Path("results/activity_reg/custom/table.md").read_text()
    assert {row["status"] for row in run_cli("--lr", "1e20")} == {"diverged"}


def test_report_trains_nothing(trained_configs, no_figures):
    flags = ["--experiment", "figure4", "--method", "ewc", "--epochs", "1", "--seeds", "0"]
    assert "No records" in get_exit_message(reg_shortcomings.main, *flags, "--report")
    reg_shortcomings.main(flags)
    before = (table := Path("results/reg_shortcomings/figure4/table.md")).read_bytes()
    table.unlink()
    reg_shortcomings.main([*flags, "--report"])
    assert table.read_bytes() == before and len(trained_configs) == 1


def test_a_truncated_record_is_named_and_run_again(run_cli, capsys):
    run_cli("--method", "ewc", "sar")
    before, path = read_results("results"), next(Path("results/records").glob("sar*"))
    path.write_bytes(path.read_bytes()[:200])
    assert len(run_cli("--method", "ewc")) == 1 and f"{path} is damaged" in capsys.readouterr().out
    run_cli("--method", "sar")
    assert read_results("results") == before
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT + 1}))
    assert "newer version" in get_exit_message(lambda flags: run_cli(*flags))


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:9000] + bytes(9) + b[9009:]]
)
def test_ctrl_c_reports_how_to_resume_and_a_damaged_checkpoint_is_not_trusted(run_cli, capsys, damage):
    activity_reg.main(["--data", "small.npz", "--epochs", "2", "--method", "si", "--out", "whole", "--device", "cpu"])
    with interrupt_after(steps=3):
        assert get_exit_message(lambda flags: run_cli(*flags), "--method", "si") == "130"
    assert "run the same command again" in capsys.readouterr().err
    (checkpoint,) = Path("results/checkpoints").iterdir()
    checkpoint.write_bytes(damage(checkpoint.read_bytes()))
    run_cli("--method", "si")
    assert "is damaged" in capsys.readouterr().out and read_results("results") == read_results("whole")


def test_a_full_disk_at_any_write_loses_nothing(run_cli, monkeypatch):
    flags = "--data small.npz --epochs 1 --method si sar --tasks 2 --device cpu --out".split()  # noqa: SIM905
    with mock.patch("os.fsync") as writes:
        activity_reg.main([*flags, "whole"])
    assert writes.call_count > 8  # every checkpoint, weights, record and table
    for failing in range(writes.call_count):

        def fsync(descriptor, writes=iter(range(failing))):  # noqa: B008
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            assert "No space left" in get_exit_message(activity_reg.main, *flags, f"out{failing}")
        assert read_results(f"out{failing}").items() <= read_results("whole").items() and not list(
            Path().rglob("*.partial")
        )
        activity_reg.main([*flags, f"out{failing}"])
        assert read_results(f"out{failing}") == read_results("whole")


def test_a_run_that_ends_during_a_report_is_not_left_out(run_cli, monkeypatch):
    run_cli("--method", "si", "sar")
    record, report = next(Path("results/records").glob("sar*")), runs.reporting.writer.write_report
    record.rename("aside")
    monkeypatch.setattr(
        runs.reporting.writer,
        "write_report",
        lambda *a: (report(*a), Path("aside").exists() and Path("aside").rename(record))[0],
    )
    assert len(run_cli("--method", "si")) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--epochs 0", "--epochs"), ("--lambda -1", "--lambda"), ("--lambda nan", "--lambda"), ("--lr 0", "--lr"),
        ("--lr inf", "--lr"), ("--batch-size 1.5", "whole number"), ("--seeds -1", "--seeds"),
        ("--label-noise 1", "below 1"), ("--temperature 0", "above 0"), ("--method kfac", "invalid choice"),
        ("--tune --lambda 1", "Keep one"), ("--quick --memory 6000 --method vcl-coreset", "to 5999"),
        ("--device cuda", "finds 0 GPUs"),
        ("--device tpu", "Use cpu"), ("--out small.npz/results", "another --out"),
        ("--split permute", "Add --data"), ("--data small.npz --tasks 7", "--tasks 3 or fewer"),
        ("--data small.npz --experiment table1", "custom"),
        ("--data small.npz --split permute --setting disjoint", "Drop --setting"),
        ("--quick --experiment table2 --tasks 6", "only 5 tasks"), ("--quick --setting disjoint", "Drop --setting"),
        ("--quick --class-order shuffled", "does not apply to table1"), ("--network vgg", "invalid choice"),
        ("--data small.npz --network cifar-cnn", "from 10 to 320 pixels"), ("--workers 0", "--workers"),
        ("--optimizer adam --momentum 0", "beta1"), ("--momentum 1", "below 1"), ("--tune -1", "--tune"),
        ("--quick --experiment figure2 --method sar vcl", "MLPs only"),
    ],
)  # fmt: skip
def test_nonsense_is_refused_before_any_training(flags, cause, run_cli, trained_configs, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cause in get_exit_message(activity_reg.main, *flags.split()) + capsys.readouterr().err.rpartition("error")[2]
    assert not trained_configs


@pytest.mark.parametrize("script", [activity_reg, reg_shortcomings])
def test_help_gives_each_default_and_examples_that_parse(script, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        script.main(["--help"])
    examples, options = capsys.readouterr().out.split("options:")
    entries = [" ".join(entry.split()) for entry in re.split(r"\n  (?=--)", options)[1:]]
    without = {entry.split()[0].rstrip(",") for entry in entries if "(default" not in entry}
    assert without <= {"--quick", "--report", "--resume", "--set", "--data"}
    assert f"(default: {'0 1 2 3 4' if script is reg_shortcomings else '0'};" in " ".join(entries)
    np.savez("my.npz", **make_arrays(10, (28, 28)))
    parsed = []
    monkeypatch.setattr(runs.Command, "run", lambda self, *experiments: parsed.append(self.request))
    for example in re.findall(r"python \w+\.py (.*?)  ", examples):
        script.run(example)
    assert len(parsed) == 5
