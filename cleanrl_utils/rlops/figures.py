"""The figures."""

import math
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.cbook import is_math_text
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import EngFormatter, MaxNLocator

from cleanrl_utils.errors import UserError
from cleanrl_utils.rlops import stats
from cleanrl_utils.rlops.aggregate import Estimates
from cleanrl_utils.rlops.model import Comparison
from cleanrl_utils.rlops.options import Options

TIME_UNITS = {"s": (1, "seconds"), "m": (60, "minutes"), "h": (3600, "hours")}
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's palette
STYLE: Any = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # conferences refuse Type 3 fonts
    "svg.hashsalt": "rlops",  # the same data gives the same file
    "savefig.dpi": 150,
}


def _look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": ("-", "--", ":")[index // len(COLOURS) % 3]}


def require_maths(texts: list[str]) -> None:
    """Refuse a label whose maths cannot be drawn."""
    for line in (line for text in texts for line in text.split("\n") if is_math_text(line)):
        try:
            MathTextParser("path").parse(line)
        except ValueError as error:
            raise UserError(f"--math cannot draw {line} ({str(error).strip().splitlines()[-1]})") from None


def panels(
    count: int, columns: int, size: tuple[float, float] = (4, 3), maths: bool = False, **shared: bool
) -> tuple[Figure, list[Any]]:
    rcParams.update(STYLE | {"text.parse_math": maths})
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)  # type: ignore[call-overload]
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def _legend(figure: Figure, labels: list[str], columns: int) -> None:
    """One legend above the panels. The figure grows to hold it, and long labels get fewer columns."""
    handles = [Line2D([], [], linewidth=2, **_look(i)) for i in range(len(labels))]
    for count in range(min(columns, len(labels)), 0, -1):
        legend = figure.legend(handles, labels, loc="outside upper center", ncols=count)
        width, height = np.divide(legend.get_window_extent().size, figure.dpi)
        if width < figure.get_figwidth() or count == 1:
            break
        legend.remove()
    figure.set_size_inches(max(figure.get_figwidth(), width + 0.2), figure.get_figheight() + height)


def _band(axis: Any, index: int, x: np.ndarray, middle: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    axis.plot(x, middle, linewidth=1.6, marker="o" if np.ptp(x) == 0 else None, **_look(index))
    axis.fill_between(x, low, high, color=_look(index)["color"], alpha=0.15, linewidth=0)


def _x_axis(axis: Any, by_time: bool, options: Options) -> None:
    axis.set_xlabel(f"Time ({TIME_UNITS[options.time_unit][1]})" if by_time else options.xlabel)
    axis.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axis.set_xlim(0, None if by_time else options.max_steps)
    if not by_time:
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))


def learning_curves(comparison: Comparison, by_time: bool, options: Options) -> Figure:
    """A panel per env: the mean over seeds, in a band of one standard deviation, as in the tables."""
    figure, axes = panels(len(comparison.env_ids), options.ncols, maths=options.math, sharex=options.sharex)
    unit, drawn = TIME_UNITS[options.time_unit][0], np.linspace(0, stats.GRID - 1, 1000).astype(int)
    for env_id, axis in zip(comparison.env_ids, axes, strict=True):
        for index, label in enumerate(comparison.labels):
            if cell := comparison.cells.get((label, env_id)):
                runs = [(x.seconds / unit if by_time else x.steps, x.values) for x in cell.series]
                grid, mean, std = (x[drawn] for x in stats.mean_curve(runs, options.rolling))
                _band(axis, index, grid, mean, mean - std, mean + std)
        axis.set_title(env_id)
    for position, axis in enumerate(axes):
        _x_axis(axis, by_time, options)
        if position % options.ncols == 0:
            axis.set_ylabel(options.ylabel)
    several = any(len(cell.runs) > 1 for cell in comparison.cells.values())
    caption = "Mean ± population standard deviation over seeds" if several else "One seed each"
    figure.supxlabel(caption, fontsize=8, color="#555555")
    _legend(figure, comparison.labels, options.ncols_legend)
    return figure


def _intervals(axis: Any, rows: dict[str, np.ndarray], colours: list[int]) -> None:
    for position, ((value, low, high), colour) in enumerate(zip(rows.values(), colours, strict=True)):
        axis.barh(position, high - low, left=low, height=0.6, color=_look(colour)["color"], alpha=0.6)
        axis.vlines(value, position - 0.3, position + 0.3, color="black", linewidth=1.5)
    axis.set_yticks(range(len(rows)), list(rows))
    axis.set_ylim(len(rows) - 0.5, -0.5)
    axis.use_sticky_edges = False
    axis.xaxis.set_major_locator(MaxNLocator(4))
    axis.grid(axis="y", visible=False)
    axis.tick_params(axis="y", length=0)
    axis.spines["left"].set_visible(False)


def _room_for(labels: list[str]) -> float:
    """Inches of width for these as tick labels."""
    return 0.08 * max(len(line) for label in labels for line in label.split("\n"))


def aggregate_figures(estimates: Estimates, options: Options) -> dict[str, Figure]:
    """By the suffix of their file names."""
    labels, made = list(estimates.aggregates), {}
    score = "Human-normalised score" if options.score_normalization_method == "atari" else "Normalised score"
    made["_aggregate"], axes = panels(
        4, 4, (2 + _room_for(labels) / 4, 1 + 0.4 * len(labels)), options.math, sharey=True
    )
    for name, axis in zip(stats.AGGREGATES, axes, strict=True):
        _intervals(axis, {label: estimates.aggregates[label][name] for label in labels}, list(range(len(labels))))
        axis.set_title(name)
    made["_aggregate"].supxlabel(score, fontsize=10)

    made["_performance_profile"], (axis,) = panels(1, 1, (5, 3.4), options.math)
    for index, label in enumerate(labels):
        _band(axis, index, estimates.thresholds, *estimates.profiles[label])
    axis.set(xlabel=f"{score} (τ)", ylabel="Share of runs above τ", ylim=(-0.02, 1.02))
    _legend(made["_performance_profile"], labels, options.ncols_legend)

    for suffix, by_time in (("_sample_efficiency", False), ("_sample_walltime_efficiency", True)):
        made[suffix], (axis,) = panels(1, 1, (5, 3.4), options.math)
        for index, label in enumerate(labels):
            x = estimates.seconds[label] / TIME_UNITS[options.time_unit][0] if by_time else estimates.steps[label]
            _band(axis, index, x, *estimates.efficiency[label])
        _x_axis(axis, by_time, options)
        axis.set_ylabel(f"{score} (IQM)")
        _legend(made[suffix], labels, options.ncols_legend)

    if estimates.improvement:
        rows = {f"{a}\nover {b}": interval for (a, b), interval in estimates.improvement.items()}
        figure, (axis,) = panels(1, 1, (3.5 + _room_for(list(rows)), 0.8 + 0.6 * len(rows)), options.math)
        _intervals(axis, rows, [labels.index(a) for a, _ in estimates.improvement])
        axis.axvline(0.5, color="grey", linestyle=":")
        axis.set(xlabel="Probability of improvement", xlim=(-0.02, 1.02), xticks=np.linspace(0, 1, 5))
        made["_probability_of_improvement"] = figure
    return made
