"""The docs against the code and the published records."""

import csv
import json
import operator
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import published
import pytest
import redraw
import scoreboard
import torch
from conftest import METHODS, ROOT, compile_latex, make_arrays, read_csv_rows, read_records
from PIL import Image
from torch import nn

import activity_reg
import common
import reg_shortcomings
import runs
from cl_utils.files import write_file
from runs.reporting.verdicts import Verdict

DOCS = ROOT / "docs"
USAGE = "".join((DOCS / f"{name}.md").read_text() for name in ("usage", "own-code", "own-data"))
MNIST = common.bundled("mnist")


def get_example(heading):
    """The first Python block under a heading of the page."""
    return re.search(rf"# {heading}\n.*?```python\n(.*?)```", USAGE, re.DOTALL)[1]


@pytest.fixture
def small_data(monkeypatch, no_figures):
    """Substitutes of a few images for the data sets that the examples name."""
    for name, classes, shape, count in (("mnist", 10, (28, 28), 20), ("cifar100", 100, (3, 4, 4), 1)):
        data = common.make_dataset(*make_arrays(classes, shape, count, 1).values())
        for module in (common, reg_shortcomings):
            monkeypatch.setitem(module.DATASETS, name, lambda directory, data=data: data)
    for name in ("mnist-sample", "fashion-mnist"):
        monkeypatch.setitem(common.DATASETS, name, common.DATASETS["mnist"])


def test_the_python_examples_in_usage_run(no_figures):
    headings = "From Python", "Your own method", "The training loop alone", "A run's final weights"
    call, method, loop, weights = map(get_example, headings)
    exec(call, names := {})
    assert [np.shape(record.result.matrix) for record in names["records"]] == [(3, 3)] * 2
    exec(method, {"__name__": "example"})
    table = Path("results/quick/activity_reg/table1/table.md").read_text()
    assert re.findall(r"^\| (\w+)", table, re.MULTILINE) == ["Method", "Finetuning", "SAR", "l2"]
    exec(loop, names := {"__name__": "example"})
    names["config"].seed_torch("weights")
    assert names["result"].accuracy > 0.4 and names["frozen"].weight.equal(nn.Linear(784, 256).weight)
    exec(weights, names := {})
    assert names["accuracy"] == pytest.approx(names["record"].result.matrix[-1][0], abs=1e-3)


def test_the_example_of_stored_samples_keeps_the_first_task(no_figures):
    exec(re.search(r"together with stored samples.*?```python\n(.*?)```", USAGE, re.DOTALL)[1], names := {})
    (record,) = names["records"]
    assert min(record.result.matrix[-1]) > 0.8 and record.result.steps == sorted(set(record.result.steps))


def test_ewc_in_a_loop_of_one_s_own_takes_the_steps_that_ours_does():
    code = get_example("Our penalties in a loop of your own").replace("range(200)", "range(30)")
    by_step = (
        code.replace(".backward()", "")
        .replace("optimizer.step()", "ewc.step(x, y, task)")
        .replace("lam=20", "lam=20, implicit=False")
    )
    weights = []
    for variant in (code, by_step, code.replace("lam=20", "lam=0")):
        exec(variant, names := {})
        weights.append(names["ewc"].theta)
    torch.testing.assert_close(weights[0], weights[1])
    assert (weights[0] - weights[2]).abs().max() > 1e-3


def test_the_final_weights_on_one_s_own_data_answer_with_its_labels(no_figures):
    content, labels = make_arrays(4), np.array(["ant", "bee", "cat", "dog"])
    np.savez("my.npz", **{key: labels[value] if key[0] == "y" else value for key, value in content.items()})
    exec(re.search(r"On your own data, read the file again.*?```python\n(.*?)```", USAGE, re.DOTALL)[1], names := {})
    true = {x.tobytes(): labels[y] for x, y in zip(content["x_test"], content["y_test"], strict=True)}
    assert names["answers"] == [true[x.numpy().tobytes()] for x in names["tasks"][0].x_test]


def test_the_subclass_shares_a_table_with_its_parent(no_figures):
    exec(get_example("Editing the scripts"), names := {"__name__": "example"})
    before, after = names["records"]
    assert before.config.lam == after.config.lam and before.result.matrix[-1] != after.result.matrix[-1]
    assert [row["method"] for row in read_csv_rows("results/quick/activity_reg/table1")] == ["sar", "latest"]


def test_the_resnet_example_runs(small_data):
    code = get_example("Your own network")
    exec(code.replace("--epochs 5", "--epochs 1 --tasks 2 --memory 4"), names := {"__name__": "example"})
    (record,) = names["records"]
    assert (record.config.network, record.config.optimizer, record.config.epochs) == ("resnet18", "adam", 1)
    # So few steps leave the batch-norm statistics unsettled, and rounding decides whether the answers collapse.
    assert record.result.status != "diverged" and np.shape(record.result.matrix) == (2, 2)
    assert "layer4.1.bn2.weight" in torch.load(f"results/weights/{record.name}.pt")


def test_the_variant_of_sar_has_a_balanced_memory_and_is_tuned_beside_sar(small_data, trained_configs):
    code = get_example("A variant of SAR, for your own paper")
    exec(code.replace("--method", "--epochs 1 --tasks 2 --memory 10 --method"), names := {"__name__": "example"})
    trials = [config.method for config in trained_configs if config.score_on == "validation"]
    assert sorted(trials) == ["balanced"] * 4 + ["sar"] * 2
    table = Path("results/activity_reg/custom/table.tex").read_text()
    assert all(text in table for text in ("balanced", "SAR", "beta = ", "tab:custom-mnist-sample"))
    assert table.count("(tuned") == 3 and "Forgetting" in table
    assert "balanced beats SAR" in Path("results/activity_reg/custom/claims.tex").read_text()
    if shutil.which("pdflatex"):
        compile_latex(Path("results/activity_reg/custom").glob("*.tex"))

    config = replace(common.Config(), tasks=1, memory=30)
    (task,) = tasks = common.make_tasks(config, [common.bundled("mnist", 300, 10)])
    indices = names["BalancedSAR"](common.make_network(config, tasks), tasks, config).select_memory(task)
    assert task.y[indices].bincount().tolist() == [3] * 10


@pytest.mark.parametrize(("script", "line"), re.findall(r"^python (\w+)\.py ([^#\n]*)", USAGE, re.MULTILINE))
def test_the_command_lines_in_the_manual_run(small_data, script, line):
    np.savez("my.npz", **make_arrays(10, train=10))
    for i, (x, y) in enumerate(zip(*list(make_arrays(4).values())[:2], strict=True)):
        Path(f"photos/{y}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(x).save(f"photos/{y}/{i}.png")
    few = "" if "--method" in line else "--method ewc"
    few += " --seeds 0 --experiment figure3" if script == "reg_shortcomings" else ""
    records = redraw.SCRIPTS[script].run(f"{line} --epochs 1 {few}")
    assert records and all(record.result.status == "ok" for record in records)
    for flag, value in re.findall(r"--(setting|class-order|network|optimizer|momentum) (\S+)", line):
        assert {str(getattr(record.config, flag.replace("-", "_"))) for record in records} == {value}


def test_every_name_in_the_map_of_the_papers_exists():
    _, first, second = re.split(r"\n## ", (DOCS / "papers.md").read_text())
    for script, text in ((reg_shortcomings, first), (activity_reg, second)):
        names = set(re.findall(r"`([A-Za-z][\w.]*)`", text)) - {*script.EXPERIMENTS, f"{script.__name__}.py"}
        assert len(names) > 15 and all(operator.attrgetter(name)(script) for name in names)


def test_published_numbers_are_those_of_the_records(no_figures, tmp_path):
    redraw.write_reports(tmp_path)
    assert redraw.list_generated_files() == redraw.list_linked_files(), "run python docs/redraw.py"
    for path in ("runs.csv", *(path for path in redraw.list_linked_files() if path.suffix == ".md")):
        assert (DOCS / path).read_text() == (tmp_path / path).read_text(), "run python docs/redraw.py"
    for page in (path.read_text() for path in redraw.PAGES):
        assert len(redraw.BLOCK.findall(page)) == page.count("<!-- table")
        assert redraw.fill_tables(page, tmp_path) == page, "run python docs/redraw.py"


def test_the_csv_has_every_published_run_once():
    with (DOCS / "runs.csv").open() as file:
        listed = list(csv.DictReader(file))
    lines = [(record.name, line) for record, line in published.read_record_lines(DOCS / "records")]
    assert sorted(row["run"] for row in listed) == sorted(name for name, _ in lines)
    assert {path.suffix for path in (DOCS / "records").iterdir()} == {".jsonl"}, "run python docs/redraw.py"
    for row in listed[::50]:
        stored = json.loads(dict(lines)[row["run"]])
        assert (int(row["seed"]), row["processor"]) == (stored["config"]["seed"], stored["environment"]["hardware"])
        if row["status"] != "diverged":
            assert float(row["accuracy"]) == pytest.approx(np.mean(stored["result"]["matrix"][-1]), abs=1e-6)


@pytest.mark.parametrize(
    ("script", "flags", "cause"),
    [
        ("activity_reg", "--experiment figure1 --memory 200 500", "unrecognized arguments: 500"),
        ("activity_reg", "--experiment table1 figure1", "name one experiment"),
        ("activity_reg", "--experiment all", "name one experiment"),
        ("activity_reg", "--seeds 0", "name one experiment"),
        ("activity", "--experiment table1", "the scripts are"),
    ],
)
def test_a_wrong_listed_command_is_named_with_its_fault(script, flags, cause):
    with (
        pytest.raises(SystemExit, match=f"published.sh, `python {script}.py {flags}`: {cause}"),
        runs.exit_on_user_error(),
    ):
        redraw.make_plan(script, flags)


def test_the_listed_commands_ask_for_the_published_runs_and_no_others():
    store, requested_configs = redraw.load_published_records(), set()
    for lines in redraw.parse_commands().values():
        for script, flags in lines:
            plan = redraw.make_plan(script, flags)
            results = runs.ExperimentResults(plan, store)
            if plan.request.tune:
                requested_configs |= {
                    config
                    for key in plan.list_rows(plan.requested_methods)
                    for config in runs.planning.tuning.list_trials(plan, key)
                }
            if not flags.endswith("# trials only"):
                requested_configs |= {
                    config for seed in plan.request.seeds for config in results.list_final_configs(seed)
                }
                requested_configs |= {r.config for r in results.rejected if r.config.seed in plan.request.seeds}
    published = [r.config for r in store.records if r.experiment != "custom"]
    assert {replace(c, corrections="") for c in requested_configs} == {replace(c, corrections="") for c in published}


def test_the_unmodified_lambdas_are_the_values_behind_the_published_records():
    all_results, checked = redraw.collect_results(), set()
    del all_results["reg_shortcomings/policies-plain"]  # it shows why that is not the default
    del all_results["activity_reg/table1-tuned-ewc"]  # the default stays the paper's
    del all_results["activity_reg/noise-paper-lambda"]  # untuned on purpose
    del all_results["activity_reg/noise-paper-grid"]  # narrower than ours
    for results in all_results.values():
        plan = results.plan
        assert not results.list_non_default_lambdas(results.records)
        at_table1s_lambdas = plan.name in ("table1", "figure1", "weak-ewc")
        papers = activity_reg.PAPER_TABLE1 if at_table1s_lambdas else ()
        for key, choice in results.choices.items():
            if key[0] in papers:
                continue
            trials = runs.planning.tuning.list_trials(plan, key)
            groups = runs.storage.records.group_by_config(
                r for r in results.trials if replace(r.config, corrections="") in trials
            )
            scores = {
                g[0].config.lam: np.mean(runs.get_accuracies(g))
                for g in groups
                if not runs.storage.records.describe_failures(g)
            }
            inside = max(
                score for lam, score in scores.items() if min(choice.grid["lam"]) < lam < max(choice.grid["lam"])
            )
            papers_grid = plan.name in ("table1", "figure1") or key[0] == "mean-imm"
            assert inside > max(scores.values()) - 0.005 or papers_grid, (plan.name, key)  # or on a plateau
            assert scores[plan.make_config(*key).lam] == scores[choice.settings["lam"]], (plan.name, key)
            checked.add(plan.protocol.benchmark)
    assert {"mnist-fellowship", "permuted-mnist", "split-notmnist-shifted", "split-cifar100", "gridworld"} <= checked


def test_each_default_lambda_is_the_lowest_of_the_best_and_lies_inside_its_grid():
    records = redraw.load_published_records().records
    for method, default in (activity_reg.LAMBDA_PER_CLASS | activity_reg.PENALTY_LAMBDAS).items():
        means = redraw.defaults.compute_means(records, method)
        assert redraw.defaults.choose_default(records, method) == default > min(means), method


def test_each_benchmark_behind_the_defaults_runs_as_the_one_that_its_records_are_found_by(small_data, monkeypatch):
    for name in ("kmnist", "notmnist-small"):
        monkeypatch.setitem(common.DATASETS, name, common.DATASETS["mnist"])
    for benchmark in redraw.defaults.UNSEEN:
        activity_reg.run(benchmark.make_argv("--method sar --epochs 1"))
        (record,) = benchmark.select_records(read_records("results/defaults"), "sar", "test")
        assert record.config.lam == activity_reg.get_default_lambda("sar", benchmark.classes)


def test_published_runs_on_the_bundled_data_keep_their_names():
    all_results = redraw.collect_results()
    lines = {record.name: line for record, line in published.read_record_lines(DOCS / "records")}
    for results in (all_results["activity_reg/table1"], all_results["reg_shortcomings/one-class"]):
        plan = runs.planning.plan.Plan(results.name, results.experiment, results.request, lambda _: [MNIST])
        for record in results.table + results.trials:
            write_file(Path(f"records/{record.name}.json"), lines[record.name])
        stored_results = runs.ExperimentResults(plan, runs.storage.store.RecordStore(Path()))
        assert stored_results.table == results.table != [] and stored_results.trials == results.trials


def test_a_record_that_is_copied_in_joins_its_benchmark_s_file(run_cli):
    run_cli("--method", "sar", "ewc")
    made = read_records()
    for path in sorted(Path("results/records").iterdir(), reverse=True) * 2:
        write_file(Path("published", path.name), path.read_bytes())
        published.merge_new_records(Path("published"))
    assert [path.name for path in Path("published").iterdir()] == ["small.jsonl"]
    assert [record for record, _ in published.read_record_lines(Path("published"))] == made
    Path("published/cut.json").write_text("{")
    with pytest.raises(common.InputError, match="cut.json is damaged"):
        published.merge_new_records(Path("published"))


def test_a_figure_is_replaced_only_if_its_pixels_change():
    picture = Image.linear_gradient("L")
    picture.save("old.png", compress_level=1)
    picture.save("same.png", compress_level=9)
    picture.putpixel((0, 0), 1)
    picture.save("other.png", compress_level=1)
    old, same, other = map(Path, ("old.png", "same.png", "other.png"))
    assert old.read_bytes() != same.read_bytes() and redraw.have_equal_pixels(old, same)
    assert not redraw.have_equal_pixels(old, other) and not redraw.have_equal_pixels(Path("none.png"), same)


def test_each_headline_sums_up_claims_about_named_methods():
    for headline in (*scoreboard.FIRST_PAPER, *scoreboard.SECOND_PAPER, *scoreboard.ADDED):
        script, experiment = headline.directory.split("/")
        claims = redraw.SCRIPTS[script].EXPERIMENTS[experiment].claims
        assert set() < {claim.methods[headline.by] for claim in filter(headline.covers_claim, claims)} <= set(METHODS)


@pytest.mark.parametrize("directory", [scoreboard.TABLE1, scoreboard.LONG_VCL])
def test_a_loss_to_vcl_at_either_number_of_epochs_decides_the_headline(directory):
    all_results = redraw.collect_results()
    rows = all_results[directory].rows
    row = "vcl-coreset", "joint"
    rows[row] = [replace(record, result=common.Result(matrix=[[1.0]])) for record in rows[row]]
    verdict = scoreboard.make_verdict_row(scoreboard.SECOND_PAPER[1], all_results)["Verdict"]
    assert verdict == "does not hold for DAR and SAR"


def test_a_method_gets_its_weakest_verdict():
    verdicts = [
        ("A", Verdict.HOLDS),
        ("B", Verdict.HOLDS),
        ("B", Verdict.DOES_NOT_HOLD),
        ("B", Verdict.UNDECIDED),
        ("C", Verdict.HOLDS),
    ]
    assert scoreboard.format_verdicts(verdicts) == "holds for A and C; does not hold for B"
    assert scoreboard.format_verdicts([("A", Verdict.OBSERVED), ("A", Verdict.HOLDS)]) == "seen at one seed for A"


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        prose = "".join(page.read_text().split("```")[::2])
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page
