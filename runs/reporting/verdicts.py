"""Judging a claim by an experiment's records."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import combinations
from typing import Any

import numpy as np
lazy from scipy.special import stdtrit

from runs.planning.experiment import BEATS, Claim, Rule
from runs.reporting.results import ExperimentResults
from runs.storage.records import Record
from runs.styles import get_display_name, is_custom_method


class Verdict(Enum):
    """What the runs say of a claim, from the most favourable to the least. One seed can only observe."""

    HOLDS = "holds"
    OBSERVED = "observed"
    UNDECIDED = "undecided"
    NOT_RUN = "not run"
    NOT_OBSERVED = "not observed"
    DOES_NOT_HOLD = "does not hold"


@dataclass(frozen=True)
class Judgement:
    """A verdict, and the evidence for it."""

    verdict: Verdict
    differences: Sequence[float] = ()  # one for each seed that did not diverge
    seeds: int = 0
    failures: Sequence[str] = ()  # "diverged" or "collapsed", for each seed at which a run did
    note: str = ""  # how the runs differ from the paper's


class NotRunError(Exception):
    """A claim needs a run of which there is no record."""


class DivergedError(Exception):
    """A claim needs a run that diverged."""


class SeedScore:
    """The Score of one seed of an experiment. It records which records a claim requested."""

    def __init__(self, results: ExperimentResults, seed: int) -> None:
        self.results = results
        self.seed = seed
        self.used: list[Record] = []

    def __call__(self, method: str, at: Any = None, metric: Callable[[Record], Any] | None = None) -> Any:
        record = next((run for run in self.results.get_group(method, at) if run.config.seed == self.seed), None)
        if record is None:
            raise NotRunError
        self.used.append(record)
        if record.result.diverged:
            raise DivergedError
        value = metric(record) if metric else record.result.accuracy
        if value is None:  # the record is older than this metric
            raise NotRunError
        return value


def make_custom_claims(results: ExperimentResults) -> list[Claim]:
    """Return the claims that each of a user's methods beats each other method in the table."""

    def claim_beats(one: Record, other: Record, at: Any) -> Claim:
        text = f"{get_display_name(one.config)} beats {get_display_name(other.config)}"
        if len(results.values) > 1:
            text += f" ({results.axis.replace('_', ' ')} {results.experiment.format_value(at)})"
        first, second = one.config.method, other.config.method
        return Claim("own", text, BEATS, lambda score: score(first, at) - score(second, at))

    claims = []
    for at in results.values:
        rows = [group[0] for group in results.get_groups(at).values()]
        rows.sort(key=lambda run: not is_custom_method(run.config))
        claims += [claim_beats(one, other, at) for one, other in combinations(rows, 2) if is_custom_method(one.config)]
    return claims


def compute_half_interval(values: Sequence[float]) -> float:
    """Half the width of the 95% t interval of the mean."""
    return float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values)))


def decide_verdict(rule: Rule, differences: Sequence[float], failed: bool = False) -> Verdict:
    """Return how the 95% interval of the mean of `differences` meets `rule`. If a run `failed`, it cannot hold."""
    mean = float(np.mean(differences))
    if len(differences) == 1:
        if not rule.low < mean <= rule.high:
            return Verdict.NOT_OBSERVED
        return Verdict.UNDECIDED if failed else Verdict.OBSERVED
    low = mean - compute_half_interval(differences)
    high = mean + compute_half_interval(differences)
    if high <= rule.low or low > rule.high:
        return Verdict.DOES_NOT_HOLD
    if rule.low < low and high <= rule.high and not failed:
        return Verdict.HOLDS
    return Verdict.UNDECIDED


def compute_paired_differences(claim: Claim, results: ExperimentResults) -> tuple[list[float], list[Record]]:
    """Return the claim's difference at each seed that all its runs have, and those runs."""
    differences = []
    used = []
    for seed in sorted({record.config.seed for record in results.records}):
        score = SeedScore(results, seed)
        try:
            differences.append(claim.difference(score))
        except NotRunError:
            continue
        except DivergedError:
            pass  # it counts as a diverged seed, with no difference
        used += score.used
    return differences, used


def judge_claim(claim: Claim, results: ExperimentResults) -> Judgement:
    differences, used = compute_paired_differences(claim, results)
    is_users = claim.section == "own"
    edited = any(is_custom_method(record.config) for record in used)
    if not used or (edited and not is_users):  # an edited method is not the paper's
        return Judgement(Verdict.NOT_RUN)
    departures = results.describe_config_differences(used)
    if departures and not claim.rule.ordering:
        return Judgement(Verdict.NOT_RUN, note=f"only as: {departures}")

    seeds = {record.config.seed for record in used}
    failed = {record.config.seed: record.result.status for record in used if record.result.status != "ok"}
    notes = [] if is_users else [departures, *results.list_non_default_lambdas(used)]
    note = "; ".join(filter(None, notes))
    if failed.keys() == seeds:
        return Judgement(Verdict.UNDECIDED, (), len(seeds), list(failed.values()), note)
    outcome = decide_verdict(claim.rule, differences, bool(failed))
    return Judgement(outcome, differences, len(seeds), list(failed.values()), note)
