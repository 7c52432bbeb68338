"""What a command line requests, in plain values."""

import argparse
import difflib
import keyword
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

import common
from cl_utils.errors import InputError
from common import Builder, Config, Method
from runs.cli.parser import TYPES, CustomCode

Methods = Mapping[str, type[Method]]
DefaultLambda = Callable[[str, int], float]  # takes a method's name, and the number of classes in a head

# The fields that --set does not reach: those that identify a run, and those that decide what its record holds.
IDENTITY_FIELDS = ("method", "seed", "benchmark", "datasets", "split", "classes_per_task", "background", "own")
RECORD_FIELDS = ("score_on", "detailed", "snapshots", "source", "network_source", "from_python", "corrections")
BENCHMARK_FIELDS = ("setting", "tasks", "class_order", "label_noise", "held_out")  # --tune does not reach these


@dataclass(frozen=True)
class Request:
    script: str  # "activity_reg" or "reg_shortcomings"
    script_methods: Methods
    get_default_lambda: DefaultLambda  # gives λ where the experiment lists none
    custom_methods: Methods = field(default_factory=dict)
    custom_networks: Mapping[str, Builder] = field(default_factory=dict)
    experiments: Sequence[str] = ()
    methods: Sequence[str] = ()  # empty: the experiment's, and the custom ones
    overrides: Mapping[str, Any] = field(default_factory=dict)  # fields of Config, and a method's own settings
    seeds: Sequence[int] = (0,)
    tune: bool = False
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # by setting. Empty: the experiment's, for λ
    quick: bool = False
    resume: bool = False
    report: bool = False
    device: str | None = None
    workers: int | None = None
    max_gb: float = 4
    data_directory: Path = Path("data")
    output_directory: Path = Path("results")
    argv: Sequence[str] = ()  # for the child processes
    from_python: bool = False
    modified_source: str = ""  # the hash of the source, unless it is unmodified

    @property
    def method_classes(self) -> Methods:
        return {**self.script_methods, **self.custom_methods}


def make_request(
    script: str,
    args: argparse.Namespace,
    script_methods: Methods,
    get_default_lambda: DefaultLambda,
    methods: CustomCode = None,
    networks: CustomCode = None,
) -> Request:
    """Return the Request of the parsed `args`. `methods` and `networks` are the custom ones, by name."""
    custom_methods = {
        name.lower() if name.lower() in script_methods else name: method_class
        for name, method_class in (methods or {}).items()
        if method_class is not script_methods.get(name.lower())
    }
    custom_networks = {name.lower(): build for name, build in (networks or {}).items()}
    check_custom_code(custom_methods, custom_networks)
    method_classes = {**script_methods, **custom_methods}
    spellings = {name.lower(): name for name in method_classes}
    requested_methods = [spellings[name] for name in args.methods or ()]

    defaults = {name: value for name, value in vars(Config()).items() if name not in IDENTITY_FIELDS + RECORD_FIELDS}
    for name in requested_methods or method_classes:
        defaults |= common.get_own_settings(method_classes[name], Config())
    overrides = parse_overrides(args, defaults)

    return Request(
        script,
        script_methods,
        get_default_lambda,
        custom_methods,
        custom_networks,
        experiments=args.experiment or args.default_experiments,
        methods=requested_methods,
        overrides=overrides,
        seeds=list(dict.fromkeys(args.seeds or ([0] if args.quick else args.default_seeds))),
        tune=args.grid is not None,
        grid={} if args.grid is None else parse_grid(args.grid, defaults, overrides),
        data_directory=args.data_dir.expanduser(),
        output_directory=(args.out or Path("results/quick" if args.quick else "results")).expanduser(),
        **{name: getattr(args, name) for name in ("quick", "resume", "report", "device", "workers", "max_gb", "argv")},
    )


def parse_overrides(args: argparse.Namespace, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that `args` gives by --set, or by a flag that is named for a field of Config."""
    overrides = {name: value for name, value in vars(args).items() if name in vars(Config()) and value is not None}
    for text in args.settings:
        name, value = parse_setting("--set", text, defaults)
        if name in overrides:
            raise InputError(f"--set {text}: another flag gives {name} too. Keep one.")
        overrides[name] = value
    if overrides.get("optimizer") == "adam" and overrides.get("momentum") == 0:
        raise InputError("--momentum is Adam's beta1, and must be above 0, got 0. Raise it, or drop it.")
    return overrides


def parse_grid(words: Sequence[str], defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the sorted values of each setting in `words`, those of --tune: NAME=V1,V2, or bare values of λ."""
    grid: dict[str, set[Any]] = defaultdict(set)
    for word in words:
        if word in defaults:
            raise InputError(f"--tune {word} has no values. Write {word}=V1,V2, without spaces.")
        key, texts = word.split("=", 1) if "=" in word else ("lam", word)
        if "=" not in word and grid.keys() - {"lam"}:  # it may be meant as one more value of the setting before it
            raise InputError(f"--tune: {word} has no name. Write NAME=V1,V2 without spaces, and lam={word} for λ.")
        for text in texts.split(","):
            name, value = parse_setting("--tune", f"{key}={text}", defaults)
            grid[name].add(value)
    for name in grid or ["lam"]:
        if name in overrides:
            raise InputError(f"--tune chooses {name}, but another flag sets it to {overrides[name]}. Keep one.")
        if name in BENCHMARK_FIELDS:
            raise InputError(f"--tune cannot choose {name}: it changes the benchmark, so the scores do not compare.")
    return {name: sorted(grid[name]) for name in sorted(grid)}


def parse_setting(flag: str, text: str, defaults: Mapping[str, Any]) -> tuple[str, Any]:
    """Return the name and the value in `text`, a NAME=VALUE of `flag`. `defaults` has the known settings."""
    name, _, value = text.partition("=")
    name = "lam" if name == "lambda" else name.replace("-", "_")
    if name not in defaults:
        nearest = difflib.get_close_matches(name.lower(), defaults, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The settings are {', '.join(defaults)}."
        raise InputError(f"{flag} {text}: no requested method has a setting {name}. {hint}")
    if not value:
        raise InputError(f"{flag} {text} has no value. Write {name}=VALUE, without spaces.")
    parse_value = TYPES.get(name) if name in vars(Config()) else None
    try:
        return name, (parse_value or TYPES.get(type(defaults[name]), TYPES[float]))(value)
    except argparse.ArgumentTypeError as error:
        raise InputError(f"{flag} {name}: {error}.") from None


def check_custom_code(methods: Methods, networks: Mapping[str, Builder]) -> None:
    for name, method_class in methods.items():
        if not (isinstance(method_class, type) and issubclass(method_class, Method)):
            raise InputError(f"methods[{name!r}] must be a subclass of common.Method, got {method_class!r}.")
        for key, value in common.get_own_settings(method_class, Config()).items():
            if keyword.iskeyword(key) or hasattr(Config, key):
                raise InputError(f"defaults[{key!r}] of {name} has a reserved name. Rename it; the field for λ is lam.")
            if not isinstance(value, int | float | str):
                raise InputError(f"defaults[{key!r}] of {name} must be a number, a string or a bool, got {value!r}.")
    for name, build in networks.items():
        if name in common.NETWORKS:
            raise InputError(f"networks[{name!r}] has the name of a built-in network. Rename it.")
        if isinstance(build, nn.Module) or not callable(build):
            actual = type(build).__name__
            raise InputError(f"networks[{name!r}] must be a function build(input_shape, outputs), got a {actual}.")
