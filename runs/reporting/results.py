"""The records of a plan. Each is looked up by its name, so a table holds no run that its flags do not request."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from common import Config
from runs.cli.request import RECORD_FIELDS
from runs.planning import tuning
from runs.planning.plan import Plan, Row
from runs.storage.records import MODIFIED_PREFIX, Origin, Record, get_origin, group_by_config
from runs.storage.store import RecordStore
from runs.styles import STYLES, get_display_name, make_label


class ExperimentResults:
    """The records that `store` now has for `plan`: for all its methods, or for `methods` alone."""

    def __init__(self, plan: Plan, store: RecordStore, methods: Collection[str] = ()) -> None:
        self.plan = plan
        self.store = store
        self.name = plan.name
        self.experiment = plan.experiment
        self.request = plan.request
        self.protocol = plan.protocol  # the experiment's, as the flags changed it
        self.axis = plan.experiment.axis  # the setting that the experiment varies
        self.values = plan.values  # the values that it takes
        self.datasets = plan.datasets
        self.method_specs = plan.method_specs
        self.requested_methods = plan.requested_methods
        self.stored_seeds = store.list_seeds()

        self.rows: dict[Row, list[Record]] = {}  # the seeds of each row, which figures and verdicts use
        self.choices: dict[Row, tuning.Choice] = {}  # of each row whose trials are complete
        self.chosen_runs: dict[str, tuning.Choice] = {}  # by the name of each run at chosen settings
        self.trials: list[Record] = []
        self.rejected: list[Record] = []  # the runs that show why --tune did not choose better settings
        for row in plan.list_rows([method for method in plan.shown_methods if method in methods or not methods]):
            self.load_row(row)
        self.trials = sort_records(self.trials, self.axis)
        self.records = sort_records([record for records in self.rows.values() for record in records], self.axis)
        self.table = sort_records(self.records + self.rejected, self.axis)

    def iter_origins(self, row: Row) -> Iterator[Origin]:
        """Yield the origins from which `row` may be taken, in order of preference."""
        command_origin = get_origin(self.plan.make_config(*row))
        is_requested = row[0] in self.requested_methods
        yield command_origin if is_requested else Origin()
        if self.request.report or (self.request.resume and not is_requested):
            yield from (command_origin, Origin())
        if self.request.report:
            yield from self.store.list_origins(row[0])

    def choose_origin(self, row: Row) -> Origin:
        """Return the first origin that has runs of `row`, so that a row never mixes origins."""
        for origin in self.iter_origins(row):
            trials = tuning.list_trials(self.plan, row, origin) if self.request.tune else []
            if self.find_records(trials) if trials else self.find_seeds(row, origin, {}):
                return origin
        return next(self.iter_origins(row))

    def load_row(self, row: Row) -> None:
        origin = self.choose_origin(row)
        grid = tuning.make_grid(self.plan, row)

        def find_trials(settings: tuning.Settings) -> list[Record]:
            return self.find_records(tuning.make_trials(self.plan, row, settings, origin))

        def find_final_runs(settings: tuning.Settings) -> list[Record]:
            return self.find_seeds(row, origin, settings)

        if grid and (self.request.tune or not any(origin)):
            configs = tuning.list_trials(self.plan, row, origin)
            trials = self.find_records(configs)
            self.trials += trials
            if len(trials) == len(configs):
                self.choices[row] = tuning.choose_settings(grid, find_trials, find_final_runs)
        settings = self.get_final_settings(row)
        self.rows[row] = [] if settings is None else find_final_runs(settings)

        choice = self.choices.get(row)
        if choice and choice.settings and self.rows[row] and find_final_runs(choice.settings) == self.rows[row]:
            self.chosen_runs |= {record.name: choice for record in find_trials(choice.settings) + self.rows[row]}
        if choice and self.request.tune:
            self.rejected += [record for rejected in choice.rejected for record in find_final_runs(rejected)]

    def get_final_settings(self, row: Row) -> tuning.Settings | None:
        """Return what --tune changes in the final runs of `row`, or None if it has not chosen yet or found nothing."""
        if not (self.request.tune and tuning.make_grid(self.plan, row)):
            return {}
        return self.choices[row].settings if row in self.choices else None

    def find_seeds(self, row: Row, origin: Origin, settings: tuning.Settings) -> list[Record]:
        """Return the final runs of `row`: every stored seed of unmodified code, and else the requested seeds."""
        seeds = self.request.seeds if any(origin) else self.stored_seeds.get(row[0], ())
        return self.find_records([self.plan.make_config(*row, origin, **settings, seed=seed) for seed in sorted(seeds)])

    def find_records(self, configs: Sequence[Config]) -> list[Record]:
        records = [self.store.find(config, self.plan.fingerprint) for config in configs]
        return [record for record in records if record]

    def list_final_configs(self, seed: int) -> list[Config]:
        """Return the requested final runs at `seed`. One that awaits its trials is a placeholder, to be counted."""
        configs = []
        for row in self.plan.list_rows(self.requested_methods):
            settings = self.get_final_settings(row)
            if settings is not None or row not in self.choices:
                changes = {"benchmark": "not yet tuned"} if settings is None else settings
                configs.append(self.plan.make_config(*row, **changes, seed=seed))
        return configs

    # ---------------------------------------------- For figures and claims --------------------------------------------

    @property
    def setting(self) -> str:
        """The name of the protocol's setting, such as "class-incremental"."""
        return self.experiment.format_value(self.protocol.setting)

    @property
    def methods(self) -> list[str]:
        """The methods that have a record."""
        return list(dict.fromkeys(record.config.method for record in self.records))

    def get_group(self, method: str, value: Any = None) -> list[Record]:
        """Return the seeds of `method` at `value` on the axis; by default, at the first."""
        return self.rows.get((method, self.values[0] if value is None else value), [])

    def get_groups(self, value: Any = None) -> dict[str, list[Record]]:
        return {method: self.get_group(method, value) for method in self.methods if self.get_group(method, value)}

    def make_label(self, record: Record) -> str:
        return make_label(record.config, record.uses)

    # --------------------------------------- How its runs differ from the paper's -------------------------------------

    def describe_config_differences(self, records: Sequence[Record]) -> str:
        """Return how `records` differ from the runs of the original experiment, or "" if they do not."""
        notes = [self.experiment.stand_in, *(item.stand_in for item in self.datasets or records)]
        if self.request.quick:
            notes[0] = f"quick, on {self.protocol.benchmark}"
        for record, *_ in group_by_config(records):
            config = record.config
            original = vars(self.plan.make_original_config(config))
            ignored = ["seed", "lam", "own", *RECORD_FIELDS]
            if config.score_on == "validation":  # a trial always holds some samples out
                ignored.append("held_out")
            if not config.min_steps:  # no task needed it, or --epochs was given, which is named
                ignored.append("min_steps")
            for field, value in vars(config).items():
                if value != original.get(field, value) and field not in ignored:
                    text = "tuned" if field in self.request.grid else self.experiment.format_value(value)
                    notes.append(f"{field.replace('_', ' ')} {text}")
            if config.source.startswith(MODIFIED_PREFIX):
                notes.append("modified source")
        return ", ".join(note for note in dict.fromkeys(notes) if note)

    def describe_other_origins(self) -> str:
        """Return a sentence for each origin in the table that is not this command's, with the rows that it gave."""
        methods = defaultdict(list)
        for row, records in self.rows.items():
            origin = get_origin(records[0].config) if records else None
            if not origin or origin == get_origin(self.plan.make_config(*row)):
                continue
            if any(origin) or self.request.modified_source:  # and not just the baselines in a program's table
                caller = "a Python program" if origin.from_python else "a shell command"
                code = "other code" if origin.source or origin.network_source else "unmodified source"
                methods[f"From {caller} on {code}"].append(get_display_name(records[0].config))
        return " ".join(f"{text}: {', '.join(dict.fromkeys(names))}." for text, names in methods.items())

    def list_non_default_lambdas(self, records: Sequence[Record]) -> list[str]:
        runs = [group[0] for group in group_by_config(records)]
        changed = [run for run in runs if run.config.lam != self.plan.make_original_config(run.config).lam]
        return sorted(set(map(self.make_label, changed)))

    def make_heading(self, records: Sequence[Record]) -> str:
        differences = self.describe_config_differences(records)
        return f"{self.experiment.title} ({differences})" if differences else self.experiment.title


def sort_records(records: Sequence[Record], axis: str = "memory") -> list[Record]:
    """Return `records` in a table's order, each once: a method that ignores `axis` has one run for all its values."""

    def get_sort_key(record: Record) -> tuple[Any, ...]:
        config = record.config
        benchmark = config.setting, config.label_noise, config.tasks
        method_rank = [*STYLES, config.method].index(config.method)
        value = getattr(config, axis, "")  # a method may lack another's own setting
        position = isinstance(value, str), value
        return *benchmark, method_rank, config.method, position, config.memory, config.lam, config.seed

    return sorted({record.name: record for record in records}.values(), key=get_sort_key)
