"""The flags that both scripts take."""

import argparse
import math
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import common
from common import LIMITS
from runs.console import UsageError

Argv = str | Sequence[str] | None  # a command line; None is the process's own
ValueParser = Callable[[str], Any]
CustomCode = Mapping[str, Any] | None  # a user's methods or networks, by name

SETTING_NAMES = {"disjoint": "class-incremental", "task-label": "task-incremental", "joint": "domain-incremental"}


def make_number_parser(number_type: type, low: float, high: float = math.inf, above: bool = False) -> ValueParser:
    """Return the parser of a number from `low` (or `above` it) to `high`. Only an integer may equal `high`."""
    expected = "a whole number" if number_type is int else "a number"
    if low > -math.inf:
        expected += f" above {low}" if above else f" of at least {low}"
    if high < math.inf:
        expected += f" and at most {high:,}" if number_type is int else f" and below {high}"

    def parse_number(text: str) -> Any:
        with suppress(ValueError):
            value = number_type(text)
            if (low <= value < high or (number_type is int and value == high)) and not (above and value == low):
                return value
        raise argparse.ArgumentTypeError(f"give {expected}, not {text!r}")

    return parse_number


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"give true or false, not {text!r}")
    return text.lower() == "true"


def parse_setting_name(text: str) -> str:
    """Return the value of config.setting for `text`, which is that value or its standard name."""
    for name, standard_name in SETTING_NAMES.items():
        if text.lower() in (name, standard_name):
            return name
    raise argparse.ArgumentTypeError(f"give one of {', '.join(SETTING_NAMES.values())}, not {text!r}")


# How a setting is parsed: by its name, or else by the type of its default. The upper limits are those of Config.
POSITIVE_INTEGERS = ("tasks", "epochs", "batch_size", "memory", "memory_batch", "fisher_samples", "workers")
POSITIVE_FLOATS = ("lr", "temperature", "xi", "initial_variance", "max_gb")
NON_NEGATIVE_FLOATS = ("lam", "momentum", "label_noise", "held_out")
TYPES: dict[Any, ValueParser] = {
    **{name: make_number_parser(int, 1, LIMITS.get(name, math.inf)) for name in POSITIVE_INTEGERS},
    **{name: make_number_parser(float, 0, LIMITS.get(name, 1e30), above=True) for name in POSITIVE_FLOATS},
    **{name: make_number_parser(float, 0, LIMITS.get(name, 1e30)) for name in NON_NEGATIVE_FLOATS},
    "setting": parse_setting_name,
    "network": str.lower,
    "min_steps": make_number_parser(int, 0),
    bool: parse_bool,
    int: make_number_parser(int, -math.inf),
    float: make_number_parser(float, -math.inf, above=True),
    str: str,
}


def make_parser(
    description: str | None,
    experiments: Iterable[str],
    default: Sequence[str],
    methods: Iterable[str],
    custom_methods: CustomCode,
    custom_networks: CustomCode,
    seeds: Sequence[int],
    defaults: Mapping[str, str],
) -> argparse.ArgumentParser:
    """Return the parser of both scripts' flags. `defaults` has the text for --help of each field's default."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.set_defaults(default_experiments=default, default_seeds=seeds)
    add = parser.add_argument

    def add_choice(flag: str, choices: Iterable[str], help_text: str, **more: Any) -> None:
        add(flag, type=str.lower, choices=list(dict.fromkeys(name.lower() for name in choices)), help=help_text, **more)

    help_text = f"any of %(choices)s (default: {' '.join(default)})"
    add_choice("--experiment", [*experiments, "all"], help_text, nargs="+", metavar="NAME")
    methods = [*methods, *(custom_methods or ())]
    add_choice(
        "--method", methods, f"any of %(choices)s {defaults['method']}", nargs="+", metavar="NAME", dest="methods"
    )
    help_text = f"a list, so --seeds 5 is the one seed 5 (default: {' '.join(map(str, seeds))}; with --quick: 0)"
    add("--seeds", "--seed", nargs="+", type=make_number_parser(int, 0), metavar="N", help=help_text)

    help_text = f"epochs per task {defaults['epochs']}; on your data, enough for 500 steps"
    add("--epochs", type=TYPES["epochs"], help=help_text)
    add("--batch-size", type=TYPES["batch_size"], help=f"samples per step {defaults['batch_size']}")
    add("--lr", type=TYPES["lr"], help=f"the learning rate {defaults['lr']}")
    add(
        "--momentum",
        type=TYPES["momentum"],
        help=f"SGD's momentum {defaults['momentum']}, or Adam's beta1 (default: 0.9)",
    )
    help_text = "with adam, --lr is 0.001 unless you give it (default: sgd; for VCL: adam)"
    add_choice("--optimizer", ["sgd", "adam"], help_text)
    networks = [*common.NETWORKS, *(custom_networks or ())]
    add_choice("--network", networks, f"one of %(choices)s {defaults['network']}", metavar="NAME")
    names = ", ".join(f"{standard_name} (or {name})" for name, standard_name in SETTING_NAMES.items())
    help_text = f"{names}, where tasks have different classes {defaults['setting']}"
    add("--setting", type=parse_setting_name, metavar="NAME", help=help_text)
    help_text = "the order in which classes go to tasks; shuffled draws it from the seed (default: sorted)"
    add_choice("--class-order", common.CHOICES["class_order"], help_text)

    help_text = f"the regularizer's weight {defaults['lam']}"
    add("--lambda", dest="lam", type=TYPES["lam"], metavar="LAMBDA", help=help_text)
    help_text = "choose settings on validation data; bare numbers are lambda (default: the experiment's lambda grid)"
    add("--tune", dest="grid", nargs="*", action="extend", metavar="NAME=V1,V2", help=help_text)
    help_text = "any other setting, such as fisher_samples=1000 or implicit=false, or one of your own method's"
    add("--set", dest="settings", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help=help_text)

    add("--quick", action="store_true", help="a small run on the bundled data, offline")
    add("--resume", action="store_true", help="reuse stored runs of custom code, if you have not changed it")
    add("--report", action="store_true", help="redraw tables, figures and verdicts from the records, with no training")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--workers", type=TYPES["workers"], metavar="N", help="processes for the runs (default: one per core or GPU)")
    add("--data-dir", type=Path, default=Path("data"), help="where data sets are kept (default: data)")
    add("--out", "--output-dir", type=Path, help="where results go (default: results; with --quick: results/quick)")
    add("--max-gb", type=TYPES["max_gb"], default=4, help="the size limit of your own data, in GB (default: 4)")
    return parser


def parse_args(parser: argparse.ArgumentParser, argv: Argv) -> argparse.Namespace:
    """Return the flags in `argv`. An invalid command line raises UsageError."""

    def raise_usage_error(message: str) -> NoReturn:
        raise UsageError(parser, message)

    parser.error = raise_usage_error  # type: ignore[method-assign]
    words = sys.argv[1:] if argv is None else argv
    if isinstance(words, str):
        lexer = shlex.shlex(words, posix=True)
        lexer.whitespace_split = True
        lexer.escape = lexer.commenters = ""  # a backslash is part of a Windows path
        words = list(lexer)
    args = parser.parse_args([str(word) for word in words])
    args.argv = [str(word) for word in words]
    return args


def is_shell_command(script: Path) -> bool:
    """Return True if Python was started only to run `script`: by its file, with -m, or as an installed command.

    A program that calls `main` is not such a start, nor is IPython's %run, a profiler, or `python -i`.
    """
    command = script.stem.replace("_", "-")
    for before, word in pairwise(sys.orig_argv):
        if not word.startswith("-") and before not in ("-W", "-X"):  # the first word that is no option of Python's
            return Path(word).name in (script.name, script.stem, command, f"{command}.exe") and not sys.flags.inspect
    return False
