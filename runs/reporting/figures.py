"""An experiment's figures. The script draws the axes, and this adds the title and the legend."""

import io
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.text import Text

from runs.reporting.results import ExperimentResults
from runs.reporting.tables import format_range
from runs.storage.records import get_non_diverged_results
from runs.styles import PLOT_STYLE, STD_GID, STYLES, get_display_name, get_style


def render_figures(results: ExperimentResults) -> dict[str, bytes]:
    """Return the figure's files, by name. Methods of ours that the paper's figure lacks get a second figure."""
    present = set(results.methods)
    extras = {method for method in present if method in STYLES and method not in results.experiment.methods}
    if results.experiment.paths or extras in (present, set()):
        return render_figure(results, results.name)
    files = render_figure(ExperimentResults(results.plan, results.store, present - extras), results.name)
    requested = ExperimentResults(results.plan, results.store, results.requested_methods)
    return files | render_figure(requested, f"{results.name}-extras")


def render_figure(results: ExperimentResults, stem: str) -> dict[str, bytes]:
    """Return a PNG with its title, and a PDF for an article, which says only how it departs from the paper."""
    if not (get_non_diverged_results(results.records) if results.experiment.methods else results.datasets):
        return {}
    notes = results.list_non_default_lambdas(results.records)
    failed = [record for record in results.records if record.result.status != "ok"]
    notes += sorted({f"{record.result.status.title()}: {results.make_label(record)}" for record in failed})

    files = {}
    with matplotlib.style.context(["default", PLOT_STYLE]):  # whatever the user's matplotlibrc says
        figure = Figure(figsize=(6.5, 3.6))
        run_description = results.experiment.draw(results, figure)
        add_legend(figure, {get_style(r.config.method).name: get_display_name(r.config) for r in results.records})
        if results.records:
            notes.append(run_description or describe_seeds(results, figure))
        titles = {"png": results.make_heading, "pdf": results.describe_config_differences}
        for suffix, metadata in (("png", None), ("pdf", {"CreationDate": None})):
            lines = [line for line in (titles[suffix](results.records), "; ".join(notes)) if line]
            figure.suptitle("\n".join(textwrap.fill(line, int(12 * figure.get_figwidth())) for line in lines))
            for text in figure.findobj(Text):  # a file's name may hold bytes that are no characters
                text.set_text(text.get_text().encode(errors="replace").decode())
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, metadata=metadata)
            files[f"{stem}.{suffix}"] = buffer.getvalue()
    return files


def describe_seeds(results: ExperimentResults, figure: Figure) -> str:
    """Return how many seeds a figure shows, and what its bands or error bars are."""
    counts = [len(get_non_diverged_results(row)) for row in results.rows.values() if get_non_diverged_results(row)]
    if max(counts) == 1:
        return "1 seed"
    has_std = figure.findobj(lambda artist: artist.get_gid() == STD_GID)
    return f"Mean ± 1 s.d. over {format_range(counts)} seeds" if has_std else f"Mean over {format_range(counts)} seeds"


def add_legend(figure: Figure, names: Mapping[str, str]) -> None:
    """One legend for all panels. `names` has the full name of each method, by its plain one."""
    handles: dict[str, Any] = {}
    for ax in figure.axes:
        artists: list[Any] = [*ax.collections, *ax.lines, *ax.containers]
        for artist in artists:
            text = str(artist.get_label())
            if text in names or not text.startswith("_"):  # matplotlib gives such a label to what has none
                handles[names.get(text, text)] = artist
    if handles:
        max_columns = max(1, int(12 * figure.get_figwidth()) // (max(len(text) for text in handles) + 5))
        lines = math.ceil(len(handles) / max_columns)
        columns = math.ceil(len(handles) / lines)
        legend = figure.legend(handles.values(), ["name"] * len(handles), loc="outside lower center", ncols=columns)
        # Given to `legend`, a name such as _mine is dropped.
        for entry, text in zip(legend.texts, handles, strict=True):
            entry.set_text(text)
