"""What is in neither paper. A reader of the papers can skip this package.

Each stage takes plain values from the one before, and imports only those above it:

    console     logging, and how a command exits
    own_data    an .npz file or an image directory → Dataset
    cli         a command line → Request
    storage     records, checkpoints, the store, and the source hash
    styles      each method's name, colour and marker
    planning    Experiment and Request → the Config of each run; tuning; the checks before training
    execution   Configs → records: jobs, the runner, workers, devices and CUDA graphs
    reporting   records → verdicts, tables and figures
    command     calls those stages in order
"""

from runs.cli.parser import TYPES, Argv, CustomCode, make_parser, parse_args
from runs.cli.request import Request, make_request
from runs.command import Command
from runs.console import exit_on_user_error
from runs.own_data import read_data
from runs.planning.datasets import DatasetLoader
from runs.planning.experiment import (
    BEATS,
    CLOSE,
    FAR_BELOW,
    MATCHES,
    NO_BETTER,
    PASSES,
    Claim,
    Columns,
    Experiment,
    Score,
)
from runs.planning.task_sizes import MIN_STEPS_ON_USER_DATA, count_min_samples
from runs.reporting.results import ExperimentResults
from runs.reporting.tables import format_mean_and_std
from runs.storage.records import Group, Record, get_accuracies, get_non_diverged_results, read_record
from runs.styles import STD_GID, compute_std, draw_band, draw_error_bars, get_display_name, get_style, is_custom_method
