"""Verdicts, on made-up records."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import InMemoryStore, make_plan
from scipy import stats

import activity_reg
import reg_shortcomings
from common import Result
from runs.reporting.results import ExperimentResults
from runs.reporting.tables import make_claim_row

JITTER = (-0.001, 0, 0.002)


def get_verdict_row(script, experiment, text, scores, **overrides):
    """The row of the one claim that starts with `text`. `scores` maps a method, or a method and a value on the axis, to
    its accuracy, its Result, or a list of either with one for each seed."""
    plan, results = make_plan(script, experiment, overrides=overrides), {}
    for k, (key, score) in enumerate(scores.items()):
        method, value = key if isinstance(key, tuple) else (key, plan.values[0])
        if not isinstance(score, list):
            score = [score if isinstance(score, Result) else score + j * (k + 1) for j in JITTER]
        for seed, result in enumerate(score):
            result = result if isinstance(result, Result) else Result(matrix=[[result]])
            results[plan.make_config(method, value, seed=seed)] = result
    (claim,) = (claim for claim in plan.experiment.claims if claim.text.startswith(text))
    return make_claim_row(claim, ExperimentResults(plan, InMemoryStore(plan, results)))


def make_switch_result(soon):
    return Result(matrix=[[0.98, 0], [0, 0.9]], curve=[[0, 0.1, 0], [1, 0.98, 0], [1.2, soon, 0], [1.4, 0, 0.9]])


def make_diagonal_result(*diagonal):
    return Result(matrix=[[value] * len(diagonal) for value in diagonal])


def make_errors(true, predicted, wrong):
    """Ten images of each digit, all right but for `wrong` of one."""
    confusion = 10 * np.eye(10, dtype=int)
    confusion[true, [true, predicted]] += -wrong, wrong
    return Result(matrix=[[1, 1]], confusion=confusion.tolist())


AR, RS, LABELLED = activity_reg, reg_shortcomings, ("ewc", "task-label")
RULES = [  # the claim, its scores as a function of x, an x that meets the rule, and one that does not
    (AR, "table1", "SAR matches", lambda x: {"sar": x}, 0.94, 0.92),
    (AR, "table1", "SAR matches", lambda x: {"sar": x}, 0.96, 0.98),
    (AR, "table1", "DAR beats GEM", lambda x: {"dar": x, "gem": 0.9}, 0.91, 0.89),
    (AR, "figure1", "SAR passes", lambda x: {("sar", 2500): x}, 0.97, 0.95),
    (AR, "figure1", "GEM with 2500 stored beats SAR",
     lambda x: {("gem", 2500): x, ("sar", 200): 0.9}, 0.92, 0.88),
    (AR, "fellowship", "SAR with 200 stored closes", lambda x: {"expert": 0.9, ("sar", 200): x}, 0.86, 0.84),
    (AR, "noise", "Label noise of 0.065 hurts GEM more than SI",
     lambda x: {("gem", 0): 0.95, ("gem", 0.065): x, ("si", 0): 0.8, ("si", 0.065): 0.75}, 0.88, 0.92),
    (AR, "noise-permuted", "Label noise of 0.2 hurts EWC more than SAR",
     lambda x: {("ewc", 0): 0.8, ("ewc", 0.2): x, ("sar", 0): 0.95, ("sar", 0.2): 0.9}, 0.73, 0.77),
    (AR, "noise-permuted", "DAR beats GEM",
     lambda x: {("dar", 0): 0.9, ("dar", 0.2): x, ("gem", 0): 0.95, ("gem", 0.2): 0.8}, 0.82, 0.78),
    (AR, "weak-ewc", "Label noise of 0.065 hurts Batch EWC more than EWC",
     lambda x: {("ewc-batch", 0): 0.8, ("ewc-batch", 0.065): x, ("ewc", 0): 0.95, ("ewc", 0.065): 0.9}, 0.73, 0.77),
    (AR, "figure2", "SAR learns most",
     lambda x: {"sar": make_diagonal_result(0.9, 0.6, x, 0.4), "dar": make_diagonal_result(*[0.5] * 4)}, 0.6, 0.4),
    (RS, "figure3", "EWC stays well below", lambda x: {"expert": 0.9, "ewc": x}, 0.78, 0.82),
    (RS, "figure2", "EWC is far worse", lambda x: {LABELLED: 0.9, "ewc": x}, 0.78, 0.82),
    (RS, "figure2", "Multi-head EWC",
     lambda x: {LABELLED: Result(matrix=[[1, 1]], classes=[1, 1], confusion=[[x, 10 - x], [0, 10]])}, 7, 9),
    (RS, "figure2", "Single-head EWC",
     lambda x: {"ewc": Result(matrix=[[0, 0.8]], with_label=[x, 0.8])}, 0.3, 0.1),
    (AR, "table1", "GEM beats VCL", lambda x: {"gem": x, "vcl": 0.9}, 0.91, 0.89),
    (RS, "figure2", "EWC retains", lambda x: {LABELLED: Result(matrix=[[0.98, 0], [x, 0.9]])}, 0.94, 0.92),
    (RS, "figure2", "A pre-trained", lambda x: {"finetune": Result(matrix=[[0.98, 0], [x, 0.9]])}, 0.87, 0.89),
    (RS, "partial", "EWC confuses", lambda x: {"ewc": make_errors(0, 9, x), "expert": make_errors(0, 9, 0)}, 5, 3),
    (RS, "partial", "EWC keeps the sh", lambda x: {"ewc": make_errors(4, 9, x), "expert": make_errors(4, 0, 1)}, 1, 3),
    (RS, "one-class", "With one class a task, EWC", lambda x: {"ewc": x, "finetune": 0.1}, 0.11, 0.13),
    (RS, "policies", "The expert passes", lambda x: {"expert": x}, 0.91, 0.89),
    (RS, "policies", "Without the label, EWC is far below the", lambda x: {"expert": 1, "ewc": x}, 0.88, 0.92),
    (RS, "policies", "Without the label, EWC is far below m", lambda x: {LABELLED: 0.9, "ewc": x}, 0.78, 0.82),
    (RS, "figure2", "EWC forgets", lambda x: {"ewc": make_switch_result(x)}, 0.48, 0.5),
]  # fmt: skip


@pytest.mark.parametrize(("script", "experiment", "text", "scores", "good", "bad"), RULES)
def test_each_rule_both_ways(script, experiment, text, scores, good, bad):
    assert get_verdict_row(script, experiment, text, scores(good))["Verdict"].startswith("holds")
    assert get_verdict_row(script, experiment, text, scores(bad))["Verdict"].startswith("does not hold")


def judge_dar_beats_gem(dar, gem, **options):
    return get_verdict_row(AR, "table1", "DAR beats GEM", {"dar": dar, "gem": gem}, **options)


def test_the_interval_is_the_paired_t_interval():
    dar, gem = [0.5, 0.7, 0.92], [0.49, 0.685, 0.9]
    low, high = stats.ttest_rel(dar, gem).confidence_interval()
    row = judge_dar_beats_gem(dar, gem + [0.99])  # a seed with no partner does not count
    assert (row["Difference"], row["Seeds"], row["Verdict"]) == (f"+0.0150 [{low:+.4f}, {high:+.4f}]", "3", "holds")
    assert judge_dar_beats_gem([0.9, 0.95], [0.91, 0.9])["Verdict"] == "undecided"


def test_one_seed_never_holds_and_no_seed_is_not_run():
    assert [judge_dar_beats_gem(dar, [0.9])["Verdict"] for dar in ([0.95], [0.85], [])] == [
        "observed",
        "not observed",
        "not run",
    ]


def test_a_record_from_before_a_metric_gives_no_verdict_on_it():
    assert get_verdict_row(RS, "figure2", "Single-head EWC", {"ewc": 0.3})["Verdict"] == "not run"


def test_a_diverged_seed_is_counted_and_bars_holds():
    row = judge_dar_beats_gem([0.9] * 5, [0.1] * 4 + [replace(Result(), status="diverged")])
    assert (row["Seeds"], row["Verdict"]) == ("5 (1 diverged)", "undecided")


def test_a_reduced_scale_or_stand_in_is_named_and_judges_only_orderings():
    assert judge_dar_beats_gem(0.95, 0.9, epochs=1)["Verdict"] == "holds (epochs 1)"
    assert judge_dar_beats_gem(0.95, 0.9, lam=3)["Verdict"] == "holds (DAR, λ = 3)"
    assert get_verdict_row(AR, "table1", "SAR matches", {"sar": 0.948}, epochs=1)["Verdict"].startswith("not run")
    assert get_verdict_row(AR, "table2-small", "SAR matches", {"sar": 0.977})["Verdict"].startswith("not run")
    assert (
        get_verdict_row(AR, "table2-small", "SAR beats SI", {"sar": 0.9, "si": 0.8})["Verdict"]
        == "holds (substitute data set)"
    )


def test_no_difference_is_made_up_for_runs_that_diverged():
    diverged, kept = Result(status="diverged"), Result(matrix=[[0.98, 0], [0.9, 0.9]])
    row = get_verdict_row(RS, "figure2", "EWC retains", {LABELLED: [diverged] * 3})
    assert (row["Difference"], row["Seeds"], row["Verdict"]) == ("", "3 (3 diverged)", "undecided: diverged")
    assert judge_dar_beats_gem([diverged] * 2, [diverged] * 2)["Difference"] == ""
    row = get_verdict_row(RS, "figure2", "EWC retains", {LABELLED: [kept, diverged]})
    assert (row["Difference"], row["Seeds"]) == ("+0.0800", "2 (1 diverged)")
