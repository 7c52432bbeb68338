"""An experiment's tables: its results, its verdicts and its tuning trials."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from common import collect_defaults
from runs.planning import tuning
from runs.planning.experiment import Claim
from runs.reporting.formats import Rows, format_latex, format_markdown
from runs.reporting.results import ExperimentResults
from runs.reporting.verdicts import Verdict, compute_half_interval, judge_claim, make_custom_claims
from runs.storage import records
from runs.storage.records import Record, group_by_config
from runs.styles import compute_std, get_display_name, get_lambda_symbol, is_custom_method

SYMBOLS = {"temperature": "τ", "fisher_samples": "N", "memory": "memory", "memory_batch": "memory batch"}
FIRST_CSV_COLUMNS = (
    "benchmark,setting,method,lambda,memory,seed,status,accuracy,backward_transfer,forward_transfer,seconds,floats,"
    "label_noise,temperature,memory_batch,tasks,epochs,network,scale,run"
)


def format_mean_and_std(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    if len(known) > 1:
        return f"{np.mean(known):.3f} ± {compute_std(known):.3f}"
    return f"{known[0]:.3f}" if known else ""


def format_mean_and_interval(differences: Sequence[float]) -> str:
    """Return the mean of the paired `differences`, and its 95% t interval if there are several."""
    if len(differences) < 2:
        return f"{differences[0]:+.4f}" if differences else ""
    mean = np.mean(differences)
    half_width = compute_half_interval(differences)
    return f"{mean:+.4f} [{mean - half_width:+.4f}, {mean + half_width:+.4f}]"


def format_range(counts: Sequence[int]) -> str:
    return f"{min(counts):,}" if min(counts) == max(counts) else f"{min(counts):,} to {max(counts):,}"


def format_accuracy(group: Sequence[Record]) -> str:
    """Return the mean accuracy of the seeds in `group`, and the count of those that diverged or collapsed."""
    text = format_mean_and_std(records.get_accuracies(group))
    failures = records.describe_failures(group)
    if not text:
        return "diverged"
    return f"{text} ({failures})" if failures else text


def format_parameters(results: ExperimentResults, record: Record) -> str:
    """Return the hyperparameters that the method of `record` uses, and those that are swept or tuned."""
    config = record.config
    texts = {}
    if "lam" in record.uses:
        texts["lam"] = f"{get_lambda_symbol(config.method)} = {config.lam:g}"
    for field, symbol in SYMBOLS.items():
        if field in record.uses and getattr(config, field):
            texts[field] = f"{symbol} = {getattr(config, field):g}"
    if config.label_noise or results.axis == "label_noise":
        texts["label_noise"] = f"label noise = {config.label_noise:g}"
    if record.result.initial_variance:
        texts["initial_variance"] = f"initial variance = {record.result.initial_variance:.3g}"

    spec = results.method_specs[config.method]
    names = results.plan.list_varied_settings(config.method)
    choice = results.chosen_runs.get(record.name)
    marks = {name: choice.get_mark(name) for name in choice.grid} if choice else {}
    for name in (*names, *marks, *(collect_defaults(spec.method_class) if is_custom_method(config) else ())):
        label = name.replace("_", " ") if name in vars(config) else name
        texts.setdefault(name, f"{label} = {spec.get_value(config, name)}")
    for name, mark in marks.items():
        texts[name] += f" ({mark})"
    return ", ".join(texts.values())


def make_identity_columns(results: ExperimentResults, group: Sequence[Record]) -> dict[str, str]:
    return {
        "Method": get_display_name(group[0].config),
        "Setting": results.experiment.format_value(group[0].config.setting),
        "Parameters": format_parameters(results, group[0]),
        "Seeds": str(len(group)),
    }


def make_result_row(results: ExperimentResults, group: Sequence[Record]) -> dict[str, str]:
    row = make_identity_columns(results, group) | {"Accuracy": format_accuracy(group)}
    has_custom_row = any(is_custom_method(run.config) or run.config.network_source for run in results.records)
    if results.experiment.paths or has_custom_row:
        row["Incremental accuracy"] = format_mean_and_std([record.result.incremental_accuracy for record in group])
        row["Forgetting"] = format_mean_and_std([record.result.forgetting for record in group])
    if results.experiment.paths:
        steps = [count for result in records.get_non_diverged_results(group) for count in result.steps]
        row["Steps a task"] = format_range(steps) if steps else ""  # format 4 has none
    row |= results.experiment.columns(results, group)
    row["Backward transfer"] = format_mean_and_std([record.result.backward_transfer for record in group])
    return row | {"Seconds": f"{np.mean([record.result.seconds for record in group]):.0f}"}


def make_claim_row(claim: Claim, results: ExperimentResults) -> dict[str, str]:
    judgement = judge_claim(claim, results)
    seeds = str(judgement.seeds or "")
    verdict = judgement.verdict.value
    if judgement.failures:
        statuses = " or ".join(sorted(set(judgement.failures)))
        seeds += f" ({len(judgement.failures)} {statuses})"
        if not judgement.differences:
            verdict += f": {statuses}"
    if judgement.note:
        verdict += f" ({judgement.note})"
    row = {"Section": claim.section, "Claim": claim.text, "Rule": claim.rule.text}
    return row | {"Difference": format_mean_and_interval(judgement.differences), "Seeds": seeds, "Verdict": verdict}


def make_tables(results: ExperimentResults) -> dict[str, tuple[str, Rows]]:
    """Return the caption and the rows of each table of `results`, by the stem of its file."""
    tables: dict[str, tuple[str, Rows]] = {}
    if results.trials:
        groups = group_by_config(results.trials)
        rows = [make_identity_columns(results, g) | {"Validation accuracy": format_accuracy(g)} for g in groups]
        names = " and ".join("λ" if name == "lam" else name for name in results.request.grid or ["lam"])
        tables["tuning"] = f"{results.make_heading(results.trials)}. The sweep of {names}, on validation data.", rows
    if results.table:
        ancestors = [results.method_specs[method].ancestor for method in results.methods]
        networks = dict.fromkeys(record.config.network for record in results.table)
        sentences = [
            f"{results.make_heading(results.table)}. Network: {' or '.join(networks)}.",
            "Final test accuracy, averaged over tasks: mean ± s.d. over seeds.",
            results.describe_other_origins(),
            results.experiment.remark(ancestors).strip(),
        ]
        rows = [make_result_row(results, group) for group in group_by_config(results.table)]
        tables["table"] = " ".join(filter(None, sentences)), rows
    claims = [*make_custom_claims(results), *results.experiment.claims]
    if results.records and claims and not results.request.quick:
        explanation = "Each claim's difference, paired over seeds, with its 95% t interval."
        rows = [make_claim_row(claim, results) for claim in claims]
        tables["claims"] = f"{results.make_heading(results.records)}. {explanation}", rows
    return tables


def format_article_table(results: ExperimentResults, name: str, caption: str, rows: Rows) -> str:
    """Return the table `name` in LaTeX, with the paper's columns if it has any. A constant column joins `caption`."""
    columns = [column for column in rows[0] if column not in ("Backward transfer", "Seconds")]
    if "Forgetting" in columns:  # a user's own comparison
        columns = ["Method", "Setting", "Parameters", "Accuracy", "Incremental accuracy", "Forgetting"]
    elif name == "table" and results.experiment.latex_columns:
        columns = list(results.experiment.latex_columns)
    for column in ("Setting", "Seeds", "Steps a task"):
        values = sorted({row.get(column, "") for row in rows} - {""}, key=lambda text: (len(text), text))
        if values and (len(values) == 1 or column not in columns):
            caption += f" {column}: {' or '.join(values)}."
            columns = [other for other in columns if other != column]
    caption = re.sub(r"^(Table|Figure) \d+: (.)", lambda match: match[2].upper(), caption)  # LaTeX numbers it
    words = [results.name, results.protocol.benchmark if results.experiment.paths else "", name.removeprefix("table")]
    label = re.sub(r"[\W_]", "-", "-".join(filter(None, words)))
    return format_latex(caption, [{column: row[column] for column in columns} for row in rows], f"tab:{label}")


def format_terminal_report(results: ExperimentResults) -> str:
    """Return the tables of `results`, with only the claims that were judged, and advice on the flags."""
    text = ""
    for name, (caption, rows) in make_tables(results).items():
        shown = [row for row in rows if not row.get("Verdict", "").startswith(Verdict.NOT_RUN.value)]
        if shown:
            text += f"\n{format_markdown(caption, shown)}"
        if len(shown) < len(rows):
            text += f"\n{len(rows) - len(shown)} of {len(rows)} claims need other runs: see {name}.md.\n"
    for record in results.records:
        if record.result.diverged:
            text += f"\n{results.make_label(record)}, seed {record.config.seed}, {records.describe_outcome(record)}.\n"
    rows_with_lambda = [row for row, group in results.rows.items() if group and "lam" in group[0].uses]
    has_default_lambda = not all(tuning.has_listed_lambda(results.plan, row) for row in rows_with_lambda)
    if has_default_lambda and not (results.request.tune or "lam" in results.request.overrides):
        text += "\nSome λ here are defaults. --tune chooses them for this benchmark.\n"
    return text


def make_csv_row(results: ExperimentResults, record: Record) -> dict[str, Any]:
    config = record.config
    result = record.result
    row: dict[str, Any] = dict.fromkeys(FIRST_CSV_COLUMNS.split(",")) | vars(config)
    row["lambda"] = row.pop("lam")
    row["datasets"] = " ".join(config.datasets)
    row["optimizer"] = results.method_specs[config.method].get_value(config, "optimizer")
    words = [shlex.quote(str(label)) for label in record.class_order]
    row["drawn_order"] = " ".join(f"'{word}'" if word[0] in "=+-@" else word for word in words)  # so it is no formula
    row["scale"] = results.describe_config_differences([record]) or "full"
    row["run"] = record.name
    row["device"] = record.environment["device"]
    row["seconds"] = round(result.seconds, 2)
    row["accuracy"] = None if result.diverged else round(result.accuracy, 6)
    for name in ("status", "floats", "backward_transfer", "forward_transfer", "incremental_accuracy", "forgetting"):
        row[name] = getattr(result, name)
    for name, value in row.pop("own"):
        row[f"own_{name}" if name in row else name] = value
    if not result.diverged:
        row |= {f"task_{t}": accuracy for t, accuracy in enumerate(result.matrix[-1], 1)}
    return row
