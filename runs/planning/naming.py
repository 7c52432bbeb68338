"""A run's name is a hash of its Config. These give equal runs one Config, and runs of different code different ones."""

from collections.abc import Sequence
from dataclasses import replace

import common
from common import METHOD_FIELDS, Config, Expert, Method
from runs.cli.request import Request
from runs.planning.task_sizes import TaskSizes
from runs.storage.records import MODIFIED_PREFIX, NAMING_DEFAULTS, Origin
from runs.storage.source_hash import hash_definitions, hash_tokens


def make_origin(request: Request, class_hash: str, network: str) -> Origin:
    """Return the origin of the runs that `request` trains on `network`. `class_hash` is that of a custom class."""
    source = class_hash
    if request.modified_source:
        source = MODIFIED_PREFIX + hash_tokens(repr((request.modified_source, class_hash)))
    build = {**common.NETWORKS, **request.custom_networks}.get(network, common.build_mlp)
    is_custom = network in request.custom_networks or getattr(build, "func", build).__module__ != "common"
    return Origin(source, hash_definitions([build]) if is_custom else "", request.from_python)


def drop_redundant_settings(config: Config, method_class: type[Method], sizes: TaskSizes) -> Config:
    """Return `config` with 0, False or "" for each setting that cannot change its result."""
    redundant = []
    if not config.source:  # only of built-in code do we know that `uses` names all that it reads
        redundant += [field for field in METHOD_FIELDS if field not in method_class.uses]
    if config.optimizer == method_class.default_optimizer:
        redundant.append("optimizer")
    if common.count_epochs(config, sizes.min_sample_count) == config.epochs:
        redundant.append("min_steps")
    return replace(config, **{field: type(NAMING_DEFAULTS[field])() for field in redundant})


def add_corrections(config: Config, method_class: type[Method], sizes: TaskSizes, validation: Sequence[str]) -> Config:
    """Return `config` with the IDs of the bug fixes that changed its result, so that no older record is reused.

    `validation` has the fingerprints of the data's own validation sets.
    """
    corrections = [method_class.mended_fault] if method_class.mended_fault else []
    sample_counts = [sum(sizes.sample_counts)] if issubclass(method_class, Expert) else sizes.sample_counts
    if any(common.merges_last_batch(count, config.batch_size) for count in sample_counts):  # format 1 did not
        corrections.append("last batch")
    if config.score_on == "validation":  # format 2 drew the validation set at random
        corrections += validation
    return replace(config, corrections=", ".join(corrections))
