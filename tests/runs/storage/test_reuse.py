"""A record is served only if a shell command made it on unmodified source, or if --resume is given."""

import importlib.util
import json
import linecache
import os
import re
import runpy
import shutil
import sys
import time
from functools import partial
from itertools import permutations
from pathlib import Path
from unittest import mock

import pytest
import torch
import update_source_hash
from conftest import (
    ROOT,
    InMemoryStore,
    compute_source_hashes,
    get_exit_message,
    interrupt_after,
    make_plan,
    read_csv_rows,
    read_records,
    read_results,
    start_process,
    wait_for_output,
)
from torch import nn

import activity_reg
import common
import reg_shortcomings
import runs
from common import Finetune
from runs.reporting.tables import make_tables
from runs.storage import source_hash

SMALL = "--data small.npz --epochs 2"
DIRECTORY = Path("results/activity_reg/custom")
KL = "return compute_distillation_kl(targets, logits[:, task.head], self.config.temperature)"
SQUARED = "return (targets - logits[:, task.head]).square().mean()"


def import_script(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(f"edited_{Path(path).stem}", path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def import_edited(monkeypatch):
    """Imports a copy of activity_reg.py with one replacement."""

    def edit(old, new):
        text = (ROOT / "activity_reg.py").read_text()
        assert old in text
        Path("activity_reg.py").write_text(text.replace(old, new))
        return import_script(Path("activity_reg.py").resolve(), monkeypatch)

    return edit


def copy_project():
    for package in ("cl_utils", "runs"):
        shutil.copytree(ROOT / package, package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("activity_reg.py", "common.py"):
        shutil.copy(ROOT / name, name)
    shutil.copy(source_hash.STORED_HASHES, next(Path("runs").rglob("source_hashes.json")))


def replace_in_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_the_stored_hash_is_that_of_the_source():
    stored = json.loads(next((ROOT / "runs").rglob("source_hashes.json")).read_text())
    assert stored == compute_source_hashes(), "run python tests/update_source_hash.py"


def test_the_hash_covers_every_source_file():
    expected = {activity_reg.SCRIPT, ROOT / "common.py", *ROOT.glob("cl_utils/**/*.py"), *ROOT.glob("runs/**/*.py")}
    assert set(source_hash.list_source_files(activity_reg.SCRIPT)) == expected


def test_the_hash_is_not_updated_for_other_weights_without_a_new_fixed_fault(monkeypatch):
    update = update_source_hash
    monkeypatch.setattr(source_hash, "STORED_HASHES", Path("hashes.json"))
    monkeypatch.setattr(update, "STORED", Path(shutil.copy(update.STORED, "weights.pt")))
    cases = update.list_cases()
    monkeypatch.setattr(update, "list_cases", lambda: {name: cases[name] for name in ("sar", "gem")})
    monkeypatch.setattr(activity_reg.SAR, "tasks_to_rehearse", lambda self: self.memories[:1])
    assert get_exit_message(lambda _: update.main()).endswith("weights: sar.") and not Path("hashes.json").exists()
    monkeypatch.setattr(activity_reg.SAR, "mended_fault", "first task", raising=False)
    update.main()
    assert Path("hashes.json").exists() and torch.load("weights.pt")["sar"]["mended_fault"] == "first task"


@pytest.mark.parametrize(
    ("old", "new", "is_modified"),
    [
        (b"# One pass through", b"\n\n# A single pass through", False),
        (b"\n", b"\r\n", False),
        (b'"""Reproduces', b'\xef\xbb\xbf"""Reproduces', False),
        (b"    main()\n", b"    main()", False),
        (b"TEST_SAMPLES = 100", b"TEST_SAMPLES = 10", True),
        (b"    @torch.no_grad()\n", b"", True),
        (b"        return [self.memories[", b"    return [self.memories[", True),
        (b"Tasks learned", b"Tasks # learned", True),
        (b"    main()\n", b"    main(\n", True),
    ],
)
def test_only_comments_and_line_endings_do_not_count(monkeypatch, old, new, is_modified):
    content = activity_reg.SCRIPT.read_bytes()
    assert old in content
    script = Path("my_activity_reg.py")
    script.write_bytes(content.replace(old, new))
    monkeypatch.setattr(source_hash, "IMPORT_TIME", time.time())
    assert bool(source_hash.hash_modified_source("activity_reg", script)) == is_modified


@pytest.mark.parametrize("age", [3600, -3600], ids=["past", "future"])
def test_the_timestamps_of_an_unpacked_archive_do_not_count(age):
    script = Path(shutil.copy(activity_reg.SCRIPT, "."))
    os.utime(script, (time.time() - age,) * 2)
    assert not source_hash.hash_modified_source("activity_reg", script)


REGISTERED_SUBCLASS = """
@lambda method_class: METHODS.update(sar=method_class)
class Halved(SAR):
    def descend(self, gradient):
        return super().descend(gradient / 2)


PAPER_METHODS = ("""
RUN_BODY = "    args = runs.parse_args(parser(methods, networks), argv)\n"


@pytest.mark.parametrize(
    ("method", "old", "new"),
    [
        ("sar", "\nPAPER_METHODS = (", REGISTERED_SUBCLASS),
        ("sar", "\nPAPER_METHODS = (", '\n_ = setattr(F, "relu", lambda x, inplace: x.tanh())\nPAPER_METHODS = ('),
        ("vcl", RUN_BODY, f"    global TRAINING_SAMPLES\n    TRAINING_SAMPLES = 1\n{RUN_BODY}"),
        ("sar", RUN_BODY, f"    nn.init.xavier_uniform_ = nn.init.kaiming_normal_\n{RUN_BODY}"),
    ],
    ids=["decorator", "unused assignment", "constant set in run", "initialisation set in run"],
)
def test_an_edit_neither_reuses_nor_replaces_an_unmodified_run(
    import_edited, run_cli, monkeypatch, trained_configs, method, old, new
):
    line = f"{SMALL} --method {method}"
    with monkeypatch.context() as patch:  # so that the edit's patches are undone
        patch.setattr(nn.functional, "relu", nn.functional.relu)
        patch.setattr(nn.init, "xavier_uniform_", nn.init.xavier_uniform_)
        script = import_edited(old, new)
        (modified,) = script.run(line)
    assert (DIRECTORY / "table.md").read_text().count("modified source") == 1
    (unmodified,) = activity_reg.run(line)
    assert modified.result.losses != unmodified.result.losses and not unmodified.config.source
    assert activity_reg.run(line) == [unmodified] and len(trained_configs) == 2
    assert script.run(f"{line} --resume") == [modified]


def test_an_edit_outside_the_script_is_modified_source(run_cli):
    (unmodified,) = run_cli("--method", "sar")
    copy_project()
    replace_in_file(
        "runs/planning/methods.py",
        "    return method_class(net",
        "    net[1].requires_grad_(False)\n    return method_class(net",
    )
    assert "modified source" in wait_for_output(start_process("activity_reg.py", *SMALL.split(), "--method", "sar"))
    assert read_csv_rows(DIRECTORY)[0]["run"] != unmodified["run"] and run_cli("--method", "sar") == [unmodified]


@pytest.mark.parametrize("name", ["activity_reg.py", "common.py"])
def test_an_edit_that_is_undone_after_the_start_is_modified_source(small_npz, name):
    """The edit is a line that restores its own file, before any other import."""
    copy_project()
    restore = f"__import__('shutil').copy({str(ROOT / name)!r}, __file__)\n"
    replace_in_file(
        name,
        "\nimport math\n" if name != "common.py" else "\nLIMITS = ",
        f"\n{restore}import math\n" if name != "common.py" else f"\n{restore}LIMITS = ",
    )
    wait_for_output(start_process("activity_reg.py", *SMALL.split(), "--method", "sar"))
    assert Path(name).read_text() == (ROOT / name).read_text() and read_records()[0].config.source


def test_a_fresh_copy_of_the_project_is_unmodified_source(small_npz):
    copy_project()
    wait_for_output(start_process("activity_reg.py", *SMALL.split(), "--method", "sar"))
    assert not runs.storage.records.uses_custom_code(read_records()[0].config)


def test_modified_source_resumes_only_its_own_checkpoints(import_edited, run_cli, capsys):
    line = f"{SMALL} --method sar"
    script = import_edited(KL, SQUARED)
    for interrupted, resumes in ((activity_reg, False), (script, True)):
        with pytest.raises(KeyboardInterrupt), interrupt_after(steps=3):
            interrupted.run(f"{line} --out {resumes}")
        script.run(f"{line} --out {resumes} --resume")
        assert ("Resuming" in capsys.readouterr().out) == resumes


def test_report_redraws_after_an_edit_to_a_plot(import_edited, run_cli, trained_configs):
    expected = run_cli("--method", "ewc", "sar", "--seeds", "0", "1")
    import_edited("set_size_inches(6.5, 4.2)", "set_size_inches(9, 9)").run(f"{SMALL} --report")
    assert read_csv_rows(DIRECTORY) == expected and len(trained_configs) == 4
    assert "From a shell command on unmodified source: EWC, SAR." in (DIRECTORY / "table.md").read_text()


def test_an_upgrade_renames_no_run_of_a_custom_class(monkeypatch):
    """Only the text of the user's classes is hashed."""
    sources = []
    monkeypatch.setattr(source_hash.inspect, "getsource", lambda item: sources.append(item) or "")
    source_hash.hash_definitions(Anchored.__mro__)
    assert {item.__qualname__.partition(".")[0] for item in sources} == {"Anchored", "object"}


def test_the_arguments_of_a_partial_builder_count():
    assert len({source_hash.hash_definitions([partial(common.build_mlp, (width,))]) for width in (5, 5, 6)}) == 2


# ------------------------------------------------- Calls from Python --------------------------------------------------


@pytest.fixture
def run_from_shell(monkeypatch):
    """Runs one line as a shell command would."""

    def run(line, script=activity_reg):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "orig_argv", ["python", "activity_reg.py"])
            return script.run(f"{line} --workers 1")

    return run


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("python activity_reg.py --quick", True),
        ("python -u -OO -W ignore -X utf8 ../project/activity_reg.py", True),
        ("python -m activity_reg", True),
        ("python env/bin/activity-reg", True),
        ("python Scripts/activity-reg.exe", True),
        ("python mine.py activity_reg.py", False),
        ("python activity-reg.py", False),
        ("python -m cProfile activity_reg.py", False),
        ("python -m ipykernel_launcher -f kernel.json", False),
        ("python", False),
    ],
)
def test_only_a_start_of_the_script_itself_is_a_shell_command(monkeypatch, start, expected):
    monkeypatch.setattr(sys, "orig_argv", start.split())
    assert runs.cli.parser.is_shell_command(activity_reg.SCRIPT) == expected


def test_each_call_gives_the_number_of_the_code_that_it_has(
    small_npz, run_from_shell, trained_configs, monkeypatch, capsys
):
    line = f"{SMALL} --method sar"
    with mock.patch("torch.nn.functional.relu", lambda x, inplace: x.tanh()):
        (first,) = activity_reg.run(line)
        assert "--resume" not in capsys.readouterr().out
    (unmodified,) = run_from_shell(line)
    with mock.patch("torch.nn.functional.relu", lambda x, inplace: x.tanh()):
        (patched,) = activity_reg.run(line)
        assert "--resume" in capsys.readouterr().out
    (unpatched,) = activity_reg.run(line)
    assert first.result.curve == patched.result.curve != unmodified.result.curve == unpatched.result.curve
    assert (
        run_from_shell(line) == [unmodified]
        and len(trained_configs) == 4
        and len(list(Path().glob("results/earlier/*"))) == 2
    )


def test_a_patch_may_read_a_setting_that_the_method_does_not(small_npz, monkeypatch):
    seen = []
    monkeypatch.setattr(Finetune, "end", lambda self, task: seen.append((self.config.lam, self.config.memory)))
    activity_reg.run(f"{SMALL} --method finetune --tasks 1 --lambda 7 --memory 9")
    assert seen == [(7, 9)]


def test_a_program_s_table_has_the_shell_s_other_rows_with_the_default_labels_and_verdicts(no_figures, run_from_shell):
    line = "--tasks 2 --epochs 1 --batch-size 20000 --network linear --method"
    directory = Path("results/activity_reg/table1")
    run_from_shell(f"{line} ewc sar")
    expected_claims = (directory / "claims.md").read_text()
    activity_reg.run(f"{line} si")
    activity_reg.run(f"{line} sar")
    assert [(row["method"], row["from_python"]) for row in read_csv_rows(directory)] == [
        ("ewc", "False"),
        ("sar", "True"),
    ]
    assert (directory / "claims.md").read_text() == expected_claims and "observed" in expected_claims
    assert not re.search("edited|python|Forgetting", (directory / "table.md").read_text())


@pytest.fixture
def patch_drift(monkeypatch):
    """Returns a context in which a program has patched SAR."""
    return lambda: mock.patch.object(activity_reg.SAR, "drift", lambda self, logits, *_: logits.square().mean() / 100)


def test_a_program_resumes_its_own_run_and_not_the_shell_s(small_npz, run_from_shell, patch_drift):
    line = f"{SMALL} --method sar"
    (unmodified,) = run_from_shell(line)
    with patch_drift():
        (expected,) = activity_reg.run(f"{line} --out unbroken")
        with pytest.raises(KeyboardInterrupt), interrupt_after(steps=3):
            activity_reg.run(line)
        (resumed,) = activity_reg.run(f"{line} --resume")
    assert resumed.result.losses == expected.result.losses != unmodified.result.losses


@pytest.mark.parametrize("flags", ["", "--tune 1 2"])
def test_a_row_never_mixes_origins(small_npz, run_from_shell, patch_drift, flags):
    line = f"{SMALL} --method sar {flags}"
    with patch_drift():
        patched = activity_reg.run(f"{line} --seeds 0 1 2")
    assert run_from_shell(f"{line} --seeds 0 1 2 --report") == patched
    assert "From a Python program" in (DIRECTORY / "table.md").read_text()
    unmodified = run_from_shell(line)
    assert run_from_shell(f"{line} --seeds 0 1 2 --report") == unmodified and len(read_csv_rows(DIRECTORY)) == 1
    assert activity_reg.run(f"{line} --seeds 0 1 2 --report") == patched
    assert not any(record.config.from_python for record in run_from_shell(f"{line} --seeds 0 1 --resume"))


def test_a_program_and_a_shell_command_share_no_checkpoint(small_npz, run_from_shell, capsys):
    for index, (first, second) in enumerate(permutations((run_from_shell, activity_reg.run))):
        line = f"{SMALL} --method sar --out {index}"
        with pytest.raises(KeyboardInterrupt), interrupt_after(steps=3):
            first(line)
        second(f"{line} --resume")
        assert "Resuming" not in capsys.readouterr().out


@pytest.mark.parametrize("new", [SQUARED, "return ("])
def test_a_program_runs_the_code_that_is_loaded_whatever_the_file_now_contains(import_edited, small_npz, capsys, new):
    script = import_edited(KL, KL)
    (before,) = script.run(f"{SMALL} --method sar")
    script.SCRIPT.write_text(script.SCRIPT.read_text().replace(KL, new))
    (after,) = script.run(f"{SMALL} --method sar --resume")
    assert after.result.curve == before.result.curve and after.name != before.name
    assert "modified source" in capsys.readouterr().out


def test_a_star_import_and_running_the_script_twice_are_calls_from_python(small_npz, trained_configs, monkeypatch):
    exec(f"from activity_reg import *\nrun('{SMALL} --method sar')", {})
    monkeypatch.setattr(sys, "argv", ["activity_reg.py", *SMALL.split(), "--method", "sar"])
    for _ in range(2):
        runpy.run_path(str(activity_reg.SCRIPT), run_name="__main__")
    assert [(config.from_python, config.source) for config in trained_configs] == [(True, "")] * 3


# --------------------------------------------- Edited code, and a user's ----------------------------------------------


def test_two_programs_in_one_directory_each_get_their_own_runs(small_npz, monkeypatch):
    """The second starts and ends while the first is between its seeds. They differ in a constant that we cannot see."""
    helper, second = type("Helper", (), {"RATE": 1}), []
    monkeypatch.setitem(sys.modules, "helper", helper)

    def run(flags=""):
        found = activity_reg.run(f"{SMALL} --method mine --seeds 0 1 2 {flags}", {"mine": WithHelper})
        return [record.result.curve for record in found]

    def on_progress(reporter):
        if not second:
            second.append(None)
            with mock.patch.object(helper, "RATE", 0.1):
                second.append(run())

    first_alone = run("--out first")
    with mock.patch.object(helper, "RATE", 0.1):
        second_alone = run("--out second")
    monkeypatch.setattr(runs.reporting.writer.Reporter, "report_if_due", on_progress)
    assert run() == first_alone != second_alone == second[1]
    assert len(list(Path("results").rglob("mine-seed*.json"))) == 6


@pytest.mark.parametrize("from_python", [False, True])
def test_modified_source_is_not_judged_against_the_paper_s_values(from_python):
    (caption, table), (_, claims) = make_table1_results(activity_reg, modified_source="hash", from_python=from_python)
    assert caption.count("modified source") == 1 and not any(row["Paper's accuracy"] for row in table)
    assert all(row["Verdict"].startswith("not run") for row in claims if "matches" in row["Claim"])


def test_rows_that_modified_source_does_not_request_are_unmodified_runs(import_edited, run_cli, trained_configs):
    _, gem = run_cli("--method", "ewc", "gem")
    import_edited(KL, SQUARED).run(f"{SMALL} --method ewc dar")
    ewc, kept, dar = read_csv_rows(DIRECTORY)
    assert kept == gem and ewc["source"] == dar["source"] != "" and len(trained_configs) == 4
    assert "unmodified source: GEM." in (DIRECTORY / "table.md").read_text()


def build_with_backbone(shape, outputs):
    backbone = nn.Linear(36, 8).requires_grad_(False)
    backbone.load_state_dict(torch.load("backbone.pt"))
    return nn.Sequential(nn.Flatten(), backbone, nn.Linear(8, outputs))


def test_a_network_that_reads_a_file_trains_again_and_the_earlier_run_is_kept(small_npz, trained_configs, capsys):
    def run(flags=""):
        return activity_reg.run(f"{SMALL} --method ewc --network mine {flags}", networks={"mine": build_with_backbone})[
            0
        ]

    torch.save({"weight": torch.zeros(8, 36), "bias": torch.zeros(8)}, "backbone.pt")
    before = run()
    torch.save({"weight": torch.eye(8, 36), "bias": torch.zeros(8)}, "backbone.pt")
    after = run()
    assert before.name == after.name and before.result.curve != after.result.curve
    (earlier,) = Path("results/earlier").iterdir()
    assert read_records(earlier) == [before] and not torch.load(earlier / f"weights/{before.name}.pt")["1.weight"].any()
    assert "--resume" in capsys.readouterr().out
    assert run("--resume") == run("--report") == after and len(trained_configs) == 2


class WithHelper(Finetune):
    def descend(self, gradient):
        import helper

        return super().descend(helper.RATE * gradient)


def test_an_edited_helper_is_never_mixed_with_its_earlier_self(small_npz, monkeypatch):
    def run(rate, flags):
        monkeypatch.setitem(sys.modules, "helper", type("Helper", (), {"RATE": rate}))
        return activity_reg.run(f"{SMALL} {flags}", {"mine": WithHelper})

    run(1, "--method mine --seeds 0 1 2")
    run(0.1, "--method finetune")
    assert [row["method"] for row in read_csv_rows(DIRECTORY)] == ["finetune"]
    with pytest.raises(KeyboardInterrupt) as caught, interrupt_after(runs=1):
        run(0.1, "--method mine --seeds 0 1")
    assert "--resume" in caught.value.__notes__[0]
    resumed = run(0.1, "--method mine --seeds 0 1 --resume")
    assert [row["seed"] for row in read_csv_rows(DIRECTORY) if row["method"] == "mine"] == ["0", "1"]
    assert [r.result.curve for r in resumed] == [r.result.curve for r in run(0.1, "--method mine --seeds 0 1")]


def test_an_own_row_that_was_not_requested_is_shown_only_on_the_user_s_word(small_npz):
    def shown(flags):
        activity_reg.run(f"{SMALL} --network mine {flags}", networks={"mine": common.build_bottleneck})
        return [row["method"] for row in read_csv_rows(DIRECTORY)]

    assert [shown(flags) for flags in ("--method si", "--method sar", "--method sar --resume")] == [
        ["si"],
        ["sar"],
        ["si", "sar"],
    ]


class Hooked(Finetune):
    def end(self, task):
        self.net[1].weight.register_hook(torch.zeros_like)


class Slowing(Finetune):
    def end(self, task):
        self.config = common.replace(self.config, lr=self.config.lr / 10)


class Anchored(Finetune):
    resumable = True

    def setup(self):
        self.anchors = []

    def loss(self, x, y, task):
        pairs = zip(self.net.parameters(), self.anchors, strict=False)
        return super().loss(x, y, task) + sum((p - a).square().sum() for p, a in pairs)

    def end(self, task):
        self.anchors = [p.detach().clone() for p in self.net.parameters()]


class Scheduled(Anchored):
    resumable = True
    defaults = {"decay": 0.9}

    def step(self, x, y, task):
        own = (("decay", 0.9 * self.config.decay),)
        self.config = common.replace(self.config, lr=self.config.decay * self.config.lr, own=own)
        super().step(x, y, task)


class ChildOfAnchored(Slowing, Anchored):
    """A parent's word does not cover it."""


class HoldsWeights(Anchored):
    resumable = True

    def setup(self):
        self.anchors, self.view = [], self.net[1].bias.detach()[5:]

    def loss(self, x, y, task):
        return (1 + self.view.sum()) * super().loss(x, y, task)


@pytest.mark.parametrize("method_class", [Hooked, Slowing, Anchored, Scheduled, ChildOfAnchored, HoldsWeights])
def test_an_interrupted_method_gives_the_unbroken_result(small_npz, capsys, method_class):
    activity_reg.run(f"{SMALL} --method mine --out whole", {"mine": method_class})
    with pytest.raises(KeyboardInterrupt), interrupt_after(steps=5):
        activity_reg.run(f"{SMALL} --method mine", {"mine": method_class})
    (record,) = activity_reg.run(f"{SMALL} --method mine --resume", {"mine": method_class})
    assert ("Resuming" in capsys.readouterr().out) == (method_class in (Anchored, Scheduled)) and read_results(
        "results"
    ) == read_results("whole")
    whole, resumed = (torch.load(f"{out}/weights/{record.name}.pt") for out in ("whole", "results"))
    torch.testing.assert_close(whole, resumed, atol=0, rtol=0)


def test_resume_is_not_advised_while_it_would_find_the_runs_of_earlier_code(run_cli, capsys, monkeypatch):
    monkeypatch.setattr(runs.planning.checks, "check_plan", mock.Mock(side_effect=KeyboardInterrupt))
    assert get_exit_message(lambda flags: run_cli(*flags, methods={"mine": Anchored}), "--method", "mine") == "130"
    assert "--resume" not in capsys.readouterr().err


def test_without_resume_an_own_checkpoint_is_set_aside(run_cli, capsys):
    with interrupt_after(steps=5):
        assert get_exit_message(lambda flags: run_cli(*flags, methods={"mine": Anchored}), "--method", "mine") == "130"
    assert "Add --resume" in capsys.readouterr().err
    activity_reg.run(f"{SMALL} --method mine", {"mine": Anchored})
    assert "Resuming" not in capsys.readouterr().out and list(Path().glob("results/earlier/*/checkpoints/*.pt"))


def test_resume_finds_a_method_from_a_notebook_after_a_restart(small_npz, trained_configs, monkeypatch):
    def cell(kernel, rate, above=""):
        text = f"{above}class Mine(Method):\n    def descend(self, g):\n        return super().descend({rate} * g)\n"
        file = f"/tmp/ipykernel_{kernel}/cell.py"
        monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(True), file))
        exec(compile(text, file, "exec"), names := {"Method": common.Method, "__name__": "notebook"})
        return activity_reg.run(f"{SMALL} --method mine --resume", {"mine": names["Mine"]})[0].name

    assert cell(11, 1) == cell(22, 1, "\n\n") != cell(22, 2) and len(trained_configs) == 2


# ------------------------------------------ Edits to a protocol or to data --------------------------------------------


def make_table1_results(script, **request):
    plan = make_plan(script, "table1", seeds=(0, 1), requested_methods=("ewc", "sar"), **request)
    results = {
        config: common.Result(matrix=[[0.5 + config.seed / 100]])
        for config in runs.planning.tuning.list_possible_runs(plan)
    }
    found = make_tables(runs.ExperimentResults(plan, InMemoryStore(plan, results)))
    return found["table"], found["claims"]


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"axis": "epochs", "values": (1,)}, "epochs 1"),
        ({"paths": ("my.npz",)}, "custom experiment"),
        ({"protocol": common.Config(datasets=("kmnist",))}, "kmnist"),
    ],
)
def test_a_changed_experiment_is_not_judged_against_the_paper(monkeypatch, changes, note):
    monkeypatch.setitem(activity_reg.EXPERIMENTS, "table1", common.replace(activity_reg.TABLE1, **changes))
    (caption, table), (_, claims) = make_table1_results(activity_reg)
    assert note in caption and not any(row["Paper's accuracy"] for row in table)
    assert all(row["Verdict"].startswith("not run") for row in claims if "matches" in row["Claim"])


def test_a_lambda_that_a_program_changes_in_place_is_reported_as_the_flag_is(monkeypatch):
    expected = make_table1_results(activity_reg, overrides={"lam": 3})
    for method in ("ewc", "sar"):
        monkeypatch.setitem(activity_reg.PERMUTED_LAMBDAS, method, 3)
    assert make_table1_results(activity_reg) == expected


def test_replaced_data_is_marked(monkeypatch, run_cli):
    monkeypatch.setitem(common.DATASETS, "mnist", lambda directory: common.bundled("mnist", 300, 100))
    activity_reg.run("--method sar")
    directory = Path("results/activity_reg/table1")
    assert (
        "edited mnist" in read_csv_rows(directory)[0]["scale"] and "0.948" not in (directory / "table.md").read_text()
    )
    assert "not run (only as: edited mnist)" in (directory / "claims.md").read_text()


def test_the_official_fingerprints_are_those_of_the_bundled_data():
    for name, fingerprint in runs.planning.datasets.OFFICIAL_FINGERPRINTS.items():
        assert reg_shortcomings.DATASETS[name](None).fingerprint == fingerprint
