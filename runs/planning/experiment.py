"""What a script declares: its experiments, and the claims that they test."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, Protocol

from matplotlib.figure import Figure

import common
from common import Config
from runs.cli.parser import SETTING_NAMES
from runs.storage.records import Record

Columns = Callable[[Any, Sequence[Record]], dict[str, str]]  # takes the ExperimentResults, and the seeds of a row


class Rule(NamedTuple):
    """A difference meets the rule if low < difference ≤ high. Only orderings are judged at a reduced scale."""

    text: str
    low: float = -math.inf
    high: float = math.inf
    ordering: bool = False


MATCHES = Rule("within 0.02", -0.02, 0.02)
BEATS = Rule("above 0", low=0, ordering=True)
NO_BETTER = Rule("at most 0.02", high=0.02, ordering=True)
FAR_BELOW = Rule("above 0.10", low=0.10, ordering=True)
CLOSE = Rule("at most 0.05", high=0.05)
PASSES = Rule("above 0", low=0)  # for a difference from a fixed level, and not from another run


class Score(Protocol):
    """One seed's results. score(method, at, metric) is a run's final accuracy, or else the `metric` of its record.

    `at` is a value on the experiment's axis, such as a setting or a memory size. By default it is the first.
    """

    def __call__(self, method: str, at: Any = None, metric: Callable[[Record], Any] | None = None) -> Any: ...


class Claim(NamedTuple):
    """A sentence, and the test of it. `difference` is computed at each seed, and its mean must meet the `rule`."""

    section: str  # of the paper; "ours" if we added the claim, and "own" if it is about a user's method
    text: str
    rule: Rule
    difference: Callable[[Score], float]
    topic: str = ""  # claims that say the same of different methods share it, and a summary selects them by it
    methods: tuple[str, ...] = ()  # those that it is about, in the order in which `text` names them


@dataclass(frozen=True)
class Experiment:
    """Runs each of `methods` on `protocol`, at each of the `values` of the setting `axis`, and draws the records."""

    title: str
    protocol: Config
    methods: tuple[str, ...]
    draw: Callable[[Any, Figure], str | None]  # draws ExperimentResults. If it shows one run, it returns which
    axis: str = "setting"  # a field of Config, or a setting in a method's `defaults`
    values: tuple[Any, ...] = ()  # if there are none, only the protocol's own value is run
    lambdas: Mapping[str, Any] = field(default_factory=dict)  # a method's λ, or its λ for each value on the axis
    grid: Callable[[str], Sequence[float]] = lambda method: common.FELLOWSHIP_GRID  # the λ that --tune tries
    quick: Mapping[str, Any] = field(default_factory=dict)  # what --quick changes: Config's fields, values, lambdas
    columns: Columns = lambda results, group: {}  # gives more columns for the table
    claims: Sequence[Claim] = ()
    stand_in: str = ""  # names the substitute for the paper's data, if there is one
    remark: Callable[[Sequence[str]], str] = lambda methods: ""  # gives more for the caption of a table of these
    paths: tuple[str, ...] = ()  # where the data is, if it is a user's own
    tuning_seeds: int = 1  # --tune averages over this many of the command's seeds
    last: tuple[str, ...] = ()  # slow methods, for which the other rows do not wait
    fixed: tuple[str, ...] = ()  # fields of the protocol that no flag changes
    latex_columns: tuple[str, ...] = ()  # the columns of the paper's own table, if it has one
    first_papers_terms: bool = False  # whether the settings are called "disjoint", "task-label" and "joint"

    def apply_quick(self) -> Experiment:
        """This experiment with the values and λ that --quick gives it."""
        values = self.quick.get("values", self.values)
        return replace(self, values=values, lambdas=self.quick.get("lambdas", self.lambdas))

    def accepts_flag(self, field: str) -> bool:
        if field == "setting" and self.protocol.split == "permute":
            return False
        if field == "class_order" and self.protocol.split != "classes":
            return False
        return field not in self.fixed

    def can_tune(self, name: str) -> bool:
        return name != self.axis and self.accepts_flag(name)

    def format_value(self, value: Any) -> str:
        """Return `value` as text. A setting gets its standard name, such as "class-incremental"."""
        return str(value if self.first_papers_terms else SETTING_NAMES.get(value, value))

    def describe_defaults(self, name: str, method_classes: Mapping[str, type[common.Method]]) -> dict[str, str]:
        """Return the text for --help of each field's default in this experiment, which is called `name`."""
        texts = {field: self.format_value(value) for field, value in vars(self.protocol).items()}
        texts[self.axis] = " and ".join(map(self.format_value, self.get_axis_values()))
        texts["method"] = " ".join(self.methods)
        lambdas = {method: self.lambdas[method] for method in self.methods if method in self.lambdas}
        texts["lam"] = "; ".join(f"{method} {lam}" for method, lam in lambdas.items()).replace("'", "")
        for method in self.methods:
            for key, value in common.collect_defaults(method_classes[method]).items():
                texts[key] = f"{texts.get(key, '')}; {method} {value}"
        return {field: f"(default in {name}: {text})".replace("%", "%%") for field, text in texts.items()}

    def get_axis_values(self) -> tuple[Any, ...]:
        return self.values or (getattr(self.protocol, self.axis),)

    def get_quick_fields(self, is_quick: bool) -> dict[str, Any]:
        """Return the fields of Config that --quick sets, if it is given."""
        return {name: value for name, value in self.quick.items() if is_quick and name in vars(self.protocol)}

    def get_listed_lambda(self, method: str, setting: str, value: Any) -> float | None:
        """Return a method's λ at a value on the axis. None if `lambdas` has none that was chosen for this `setting`."""
        lam = self.lambdas.get(method)
        if self.axis == "setting" and isinstance(lam, Mapping):
            return lam.get(setting)
        if isinstance(lam, Mapping):
            if lam and all(isinstance(key, Real) for key in (value, *lam)):
                value = min(lam, key=lambda listed: abs(listed - value))  # such as a --memory that is not listed
            lam = lam.get(value)
        settings = self.get_axis_values() if self.axis == "setting" else [self.protocol.setting]
        return lam if setting in settings else None
