"""How each method is named and drawn."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_hex
from matplotlib.transforms import ScaledTranslation

from common import Config
from runs.storage.records import MODIFIED_PREFIX

STYLES = {  # name, colour (from Okabe and Ito's and Tol's colour-blind safe sets) and marker
    "finetune": ("Finetuning", "#888888", "x"),
    "expert": ("Expert", "#000000", "*"),
    "ewc": ("EWC", "#E69F00", "s"),
    "ewc-batch": ("Batch EWC", "#A6761D", "8"),
    "kfac": ("K-FAC EWC", "#0072B2", "D"),
    "si": ("SI", "#009E73", "v"),
    "mean-imm": ("Mean-IMM", "#882255", "<"),
    "mode-imm": ("Mode-IMM", "#CC6677", ">"),
    "gem": ("GEM", "#56B4E9", "^"),
    "vcl": ("VCL", "#DDCC77", "p"),
    "vcl-coreset": ("VCL + coreset", "#999933", "h"),
    "lwf": ("LwF", "#117733", "+"),
    "replay": ("Replay", "#332288", "P"),
    "dar": ("DAR", "#CC79A7", "d"),
    "sar": ("SAR", "#D55E00", "o"),
}
# Of methods that run close together, the one drawn later is broken and the other may be wide, so that both show.
DASHES = {"ewc": "--", "kfac": ":", "mode-imm": "-.", "vcl-coreset": "-.", "lwf": ":", "sar": "--"}
WIDE = ("dar",)
PLOT_STYLE: Any = {  # for a figure 6.5 inches wide, printed at an article's 4.8
    "font.size": 10,
    "axes.titlesize": 10,
    "figure.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "lines.markersize": 5,
    "lines.markerfacecolor": "none",
    "savefig.dpi": 160,
    "pdf.fonttype": 42,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,
}
CUSTOM_MARKERS = ("X", "1", "2", "3", "4", "H")  # none of those in STYLES
STD_GID = "spread"  # the gid of a band or an error bar, so that its figure can say what they are


class Style(NamedTuple):
    name: str
    colour: str
    marker: str


def get_style(method: str) -> Style:
    """Return the name, colour and marker of `method`. Those of a custom method depend only on its name."""
    if method in STYLES:
        return Style(*STYLES[method])
    hue, value, marker, *_ = hashlib.sha256(method.encode(errors="replace")).digest()
    colour = to_hex(tuple(hsv_to_rgb((hue / 256, 0.85, 0.4 + value / 640))))  # dark enough for a white page
    return Style(method, colour, CUSTOM_MARKERS[marker % len(CUSTOM_MARKERS)])


def is_custom_method(config: Config) -> bool:
    """Return True if the run's row is labelled as a user's method: it has a new name, or a class given from Python."""
    return config.method not in STYLES or bool(config.source) and not config.source.startswith(MODIFIED_PREFIX)


def get_display_name(config: Config) -> str:
    if is_custom_method(config) and config.method in STYLES:
        return f"{get_style(config.method).name} (edited)"
    return get_style(config.method).name


def get_lambda_symbol(method: str) -> str:
    return "c" if method == "si" else "λ"


def make_label(config: Config, uses: Sequence[str]) -> str:
    """Return the display name of the method of `config`, with its λ if that is among the settings that it `uses`."""
    lam = f", {get_lambda_symbol(config.method)} = {config.lam:g}" if "lam" in uses else ""
    return get_display_name(config) + lam


def compute_std(values: Sequence[float]) -> float | None:
    """Return the standard deviation over seeds. One seed has none."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def compute_mean_and_std(samples: Iterable[Any]) -> np.ndarray:
    """Return the means and the standard deviations to draw. `samples` has the seeds' values at each x."""
    return np.reshape([(np.mean(seeds), compute_std(seeds) or 0) for seeds in samples], (-1, 2)).T


def get_line_style(method: str) -> dict[str, Any]:
    name, colour, marker = get_style(method)
    dashes = DASHES.get(method, "-") if method in STYLES else ":"
    width = 3.2 if method in WIDE else 1.6
    return {"label": name, "color": colour, "marker": marker, "linestyle": dashes, "linewidth": width}


def draw_band(ax: Axes, method: str, x: Any, samples: Iterable[Any], **options: Any) -> None:
    """Draw the mean over seeds, in a band of one standard deviation."""
    mean, std = compute_mean_and_std(samples)
    ax.plot(x, mean, **(get_line_style(method) | options))
    ax.fill_between(x, mean - std, mean + std, color=get_style(method).colour, alpha=0.15, linewidth=0, gid=STD_GID)


def draw_error_bars(ax: Axes, method: str, x: Any, samples: Iterable[Any], shift: float, **options: Any) -> None:
    """Draw the mean over seeds with bars of one standard deviation, `shift` points to the right to clear others."""
    mean, std = compute_mean_and_std(samples)
    moved = ax.transData + ScaledTranslation(shift / 72, 0, ax.figure.dpi_scale_trans)
    ax.plot(x, mean, transform=moved, **(get_line_style(method) | options))
    ax.vlines(x, mean - std, mean + std, transform=moved, color=get_style(method).colour, linewidth=0.8, gid=STD_GID)
    ax.update_datalim([*zip(x, mean - std, strict=True), *zip(x, mean + std, strict=True)])
    ax.autoscale()
