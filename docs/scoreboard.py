"""The short tables of the README and of the pages of results: a method or a claim in each row."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

import activity_reg
import reg_shortcomings
import runs
from activity_reg import BASELINES, PAPER_METHODS
from runs.planning.experiment import Claim
from runs.reporting.results import ExperimentResults
from runs.reporting.tables import format_mean_and_interval
from runs.reporting.verdicts import Verdict, judge_claim

AllResults = Mapping[str, ExperimentResults]  # by directory
Row = dict[str, str]


class Headline(NamedTuple):
    """One row that sums up the claims on a `topic`, of the results in a `directory`."""

    text: str
    directory: str
    topic: str
    first: Collection[str] = ()  # if given, only the claims whose first method is among these
    second: Collection[str] = ()  # if given, only the claims whose second method is among these
    by: int = 0  # the verdicts are grouped by each claim's first method (0), or by its second (1)

    def covers_claim(self, claim: Claim) -> bool:
        expected = zip(claim.methods, (self.first, self.second), strict=False)
        return claim.topic == self.topic and all(method in among for method, among in expected if among)


TABLE1 = "activity_reg/table1"
LONG_VCL = "activity_reg/table1-vcl-100"
CORESET = "vcl-coreset"
EWC_SI_GEM = ("ewc", "si", "gem")
FIGURE2 = "reg_shortcomings/figure2"
FIRST_PAPER = [
    Headline(
        "A single-head model is far worse without the task label at test time than with it", FIGURE2, "wrong task"
    ),
    Headline("It is also far worse than a multi-head model with the label", FIGURE2, "heads"),
    Headline("Without the label, it forgets the first task almost at once", FIGURE2, "forgets"),
    Headline("With the label, it retains the first task, to within 0.05", FIGURE2, "retains"),
    Headline("With joint classes, it ends far below the expert", "reg_shortcomings/figure3", "below the expert"),
]
SECOND_PAPER = [
    Headline("Table 1: each method reaches the paper's accuracy, to within 0.02", TABLE1, "matches"),
    Headline("Table 1: DAR and SAR beat all the paper's baselines", TABLE1, "beats", PAPER_METHODS, BASELINES),
    Headline("Table 1: EWC, SI and VCL end below GEM", TABLE1, "beats", ["gem"], by=1),
    Headline("Table 1: SI beats EWC, and a coreset helps VCL", TABLE1, "beats", ["si", "vcl-coreset"]),
    Headline("Figure 1: DAR and SAR beat GEM at every size of the memory", "activity_reg/figure1", "beats"),
    Headline(
        "Figure 1: with 200 stored, they trail GEM with 2,500",
        "activity_reg/figure1",
        "beats across sizes",
        ["gem"],
        PAPER_METHODS,
        by=1,
    ),
    Headline(
        "Table 2: they beat EWC, SI and GEM on notMNIST", "activity_reg/table2", "beats", PAPER_METHODS, EWC_SI_GEM
    ),
    Headline(
        "Figure 2: they beat EWC, SI and GEM on CIFAR-100", "activity_reg/figure2", "beats", PAPER_METHODS, EWC_SI_GEM
    ),
]
ADDED = [
    Headline("RS §4.2: a weight penalty confuses classes that never meet", "reg_shortcomings/partial", "confuses"),
    Headline(
        "RS §6: with one class a task, it does no better than finetuning",
        "reg_shortcomings/one-class",
        "no better",
    ),
    Headline("RS §6: distilled policies need the task label", "reg_shortcomings/policies", "needs the label"),
    Headline(
        "AR §3.1: on permuted MNIST, 20% of wrong labels hurt EWC and GEM more than DAR and SAR",
        "activity_reg/noise-permuted",
        "hurt more",
        second=PAPER_METHODS,
    ),
    Headline(
        "AR §3.1: they hurt EWC more, if it keeps the paper's λ and is not tuned",
        "activity_reg/noise-paper-lambda",
        "hurt more",
        first=["ewc"],
        second=PAPER_METHODS,
    ),
    Headline("AR §3.1: with those labels, DAR and SAR beat EWC and GEM", "activity_reg/noise-permuted", "beats"),
    Headline(
        "AR §5.3: with noisy labels, EWC, SI and GEM end below DAR and SAR",
        "activity_reg/table2-small",
        "beats",
        PAPER_METHODS,
        EWC_SI_GEM,
        by=1,
    ),
    Headline(
        "AR §5.3: 6.5% of wrong labels hurt EWC and GEM more than SI, DAR and SAR",
        "activity_reg/noise",
        "hurt more",
    ),
    Headline(
        "Both papers: 200 samples a task close the gap to the expert, without the task label",
        "activity_reg/fellowship",
        "closes gap",
    ),
]
WORDING = {Verdict.OBSERVED: "seen at one seed", Verdict.NOT_OBSERVED: "not seen at one seed"}


def join_names(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def format_verdicts(verdicts: Sequence[tuple[str, Verdict]]) -> str:
    """Sum up pairs of a method's name and a verdict. A method with several verdicts gets its weakest."""
    by_method = defaultdict(list)
    for method, verdict in verdicts:
        by_method[method].append(verdict)
    weakest = {method: max(found, key=list(Verdict).index) for method, found in by_method.items()}
    parts = []
    for verdict in Verdict:
        methods = [method for method in weakest if weakest[method] == verdict]
        if methods:
            parts.append(f"{WORDING.get(verdict, verdict.value)} for {join_names(methods)}")
    return "; ".join(parts)


def make_vcl_variants(all_results: AllResults) -> dict[int, ExperimentResults]:
    """Return Table 1 by the epochs of its VCL with a coreset: as it is, and with the longer runs in that row."""
    table1 = all_results[TABLE1]
    longer = copy(table1)
    longer.rows = table1.rows | {row: group for row, group in all_results[LONG_VCL].rows.items() if row[0] == CORESET}
    return {results.get_group(CORESET)[0].config.epochs: results for results in (table1, longer)}


def make_vcl_rows(all_results: AllResults) -> list[Row]:
    """Return the lead of DAR and SAR over VCL with a coreset, at each of its numbers of epochs."""
    rows = []
    for epochs, results in make_vcl_variants(all_results).items():
        for claim in results.experiment.claims:
            if claim.methods[1:] == (CORESET,):
                judged = judge_claim(claim, results)
                row = {"Claim": claim.text, "VCL's epochs": str(epochs)}
                rows.append(
                    row | {"Difference": format_mean_and_interval(judged.differences), "Verdict": judged.verdict.value}
                )
    return rows


def make_verdict_row(headline: Headline, all_results: AllResults) -> Row:
    """Return the verdicts on `headline`. Those on Table 1's ranking are the weaker of those at VCL's two lengths."""
    if headline.directory not in all_results:  # published.sh has no command for it
        return {"Claim": headline.text, "Verdict": "never run"}
    verdicts = []
    notes = []  # how its runs differ from the paper's
    results = all_results[headline.directory]
    is_table1_ranking = headline.directory == TABLE1 and headline.topic == "beats"
    variants = list(make_vcl_variants(all_results).values()) if is_table1_ranking else [results]
    for claim in filter(headline.covers_claim, results.experiment.claims):
        judged = [judge_claim(claim, variant) for variant in variants]
        verdicts += [(runs.get_style(claim.methods[headline.by]).name, judgement.verdict) for judgement in judged]
        notes.append(judged[0].note)
    note = "; ".join(note for note in dict.fromkeys(notes) if note)
    return {
        "Claim": headline.text,
        "Verdict": f"{format_verdicts(verdicts)} ({note})" if note else format_verdicts(verdicts),
    }


def format_mean(group: Sequence[runs.Record], metric: reg_shortcomings.Metric = reg_shortcomings.get_accuracy) -> str:
    """Return a metric's mean over the seeds that did not diverge. It is empty unless all their records hold it."""
    values: list[Any] = [metric(record) for record in group if not record.result.diverged]
    return "" if None in values else f"{np.mean(values):.3f}"


def make_fellowship_rows(all_results: AllResults) -> list[Row]:
    """Return each way to train, and each way to test."""
    disjoint = all_results["reg_shortcomings/figure2"]
    rows = []
    for method in ("finetune", *reg_shortcomings.PENALTIES, "expert"):
        single_head, multi_head = disjoint.get_group(method, "disjoint"), disjoint.get_group(method, "task-label")
        rows.append(
            {
                "Method": runs.get_style(method).name,
                "Single-head": format_mean(single_head),
                "Single-head, task label": format_mean(single_head, reg_shortcomings.get_accuracy_with_task_label),
                "Multi-head": format_mean(multi_head, reg_shortcomings.get_accuracy_without_label),
                "Multi-head, task label": format_mean(multi_head),
                "Joint classes": format_mean(all_results["reg_shortcomings/figure3"].get_group(method)),
            }
        )
    return rows


def make_switch_rows(all_results: AllResults) -> list[Row]:
    """Return the earlier tasks' accuracy around each task switch in Figure 2's single-head runs."""
    epoch = 750  # an epoch's steps: 48,000 training samples in batches of 64
    steps_per_task = epoch * reg_shortcomings.FELLOWSHIP.epochs
    moments = {  # the tasks learned, and the steps since then
        "30 steps into task 2": (1, 30),
        "1 epoch into task 2": (1, epoch),
        "end of task 2": (2, 0),
        "3 steps into task 3": (2, 3),
        "10 steps into task 3": (2, 10),
        "end of task 3": (3, 0),
    }
    rows = []
    for method in reg_shortcomings.PENALTIES:
        finished = runs.get_non_diverged_results(all_results["reg_shortcomings/figure2"].get_group(method, "disjoint"))
        without_label = np.mean([result.curve for result in finished], 0)
        with_label = np.mean([result.curve_with_label for result in finished], 0)
        for moment, (learned, steps) in moments.items():
            (point,) = np.flatnonzero(np.isclose(without_label[:, 0], learned + steps / steps_per_task))
            row = {"Method": runs.get_style(method).name, "When": moment}
            for task in (1, 2):
                row |= {
                    f"Task {task}": f"{without_label[point, task]:.2f}",
                    f"Task {task}, with label": f"{with_label[point, task]:.2f}",
                }
            rows.append(row)
    return rows


def make_added_seed_rows(all_results: AllResults) -> list[Row]:
    """Return each verdict that changed when we added seeds to an experiment post hoc."""
    first_seeds = {"reg_shortcomings/figure2": 5, TABLE1: 5, "activity_reg/figure2": 3}
    rows = []
    for directory, count in first_seeds.items():
        results = all_results[directory]
        at_first = copy(results)
        at_first.records = [record for record in results.records if record.config.seed < count]
        for claim in results.experiment.claims:
            before, after = (judge_claim(claim, seeds).verdict.value for seeds in (at_first, results))
            if before != after:
                rows.append({"Claim": claim.text, "Before": before, "With the added seeds": after})
    return rows


def make_table1_rows(all_results: AllResults) -> list[Row]:
    rows = []
    for method, paper in activity_reg.PAPER_TABLE1.items():
        group = all_results[TABLE1].get_group(method)
        rows.append({"Method": runs.get_style(method).name, "The paper's": f"{paper:.3f}", "Ours": format_mean(group)})
        rows[-1]["Our seeds"] = str(len(group))
        if method == CORESET:
            group = all_results[LONG_VCL].get_group(method)
            name = f"{rows[-1]['Method']}, {group[0].config.epochs} epochs"
            rows.append(rows[-1] | {"Method": name, "Ours": format_mean(group), "Our seeds": str(len(group))})
    return rows


def make_tables(all_results: AllResults) -> dict[str, list[Row]]:
    """Return the rows of every short table, by the name of its file."""
    groups = {"first-paper": FIRST_PAPER, "second-paper": SECOND_PAPER, "added": ADDED}
    verdicts = {name: [make_verdict_row(headline, all_results) for headline in group] for name, group in groups.items()}
    return verdicts | {
        "fellowship": make_fellowship_rows(all_results),
        "added-seeds": make_added_seed_rows(all_results),
        "vcl-epochs": make_vcl_rows(all_results),
        "table1": make_table1_rows(all_results),
    }
