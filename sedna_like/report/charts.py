"""Draw the report's charts as SVG. Their titles and legends are in the HTML page."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, EngFormatter, LogLocator, MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike, NDArray

from sedna_like.errors import printable
from sedna_like.metrics.intervals import CalibrationPoint
from sedna_like.report.summary import JobSummary, Participation

# Okabe and Ito's colours, which stay apart under colour blindness.
JOB_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999")
OUTCOME_COLOURS = {
    Participation.NOT_ASKED: "#f2f4f6",
    Participation.COUNTED: "#a5cbe3",
    Participation.NO_SAMPLES: "#8b949e",
    Participation.ABSENT: "#f0c24b",
    Participation.REJECTED: "#b3261e",
}
MAX_NAMED_ROWS = 30
MAX_MARKED_POINTS = 30
MAX_NAMED_CLASSES = 20
MAX_COUNTED_CLASSES = 12
# A diverged job would otherwise flatten the others into one line.
LOGARITHMIC_RATIO = 1000
# Matplotlib's margins and ticks overflow near the largest float.
LARGEST_DRAWN = 1e100


class Line(NamedTuple):
    """One line of a chart: its values by round, and how it is drawn."""

    points: Mapping[int, float]
    colour: str
    is_dashed: bool = False


def lines(series: Sequence[Line], unit: str = "") -> bytes:
    """Draw an SVG line chart of values against the round number.

    If a `unit` such as "s" is given, the y-axis shows that unit and starts at 0.
    """
    with _chart(3.1, 2.0) as axes:
        drawn = [_drawable(list(line.points.values())) for line in series]
        for line, values in zip(series, drawn, strict=True):
            _line(axes, list(line.points), values, line.colour, line.is_dashed)
        if unit:
            axes.set_ylim(0, 1.08 * np.concatenate(drawn).max() or 1)
            axes.yaxis.set_major_formatter(EngFormatter(unit))
        else:
            _choose_scale(axes, drawn)
        return _svg(axes)


def bands(series: Sequence[Mapping[int, Sequence[float]]]) -> bytes:
    """Draw an SVG chart of how much a metric varies between sites in each round.

    Each job gets a line for the median site, in a shaded band from the lowest value to the highest.
    """
    with _chart(3.1, 2.0) as axes:
        drawn = []
        for points, colour in zip(series, JOB_COLOURS, strict=False):
            if points:
                quantiles = [
                    np.quantile(_drawable(sites), (0, 0.5, 1)) for sites in points.values()
                ]
                low, median, high = np.transpose(quantiles)
                # The edge shows the band of a job that has only one round.
                axes.fill_between(list(points), low, high, color=colour, alpha=0.18, linewidth=1)
                _line(axes, list(points), median, colour)
                drawn += [low, high]
        _choose_scale(axes, drawn)
        return _svg(axes)


def attendance(job: JobSummary) -> bytes:
    """Draw an SVG grid of workers by rounds, coloured by whether each took part or was left out."""
    names, last = list(job.sites), job.history[-1].round
    cells = np.full((len(names), last), Participation.NOT_ASKED, np.uint8)
    for row, site in zip(cells, job.sites.values(), strict=True):
        row[[round - 1 for round in site.outcomes]] = list(site.outcomes.values())
    with _chart(6.4, 0.6 + 0.15 * min(len(names), MAX_NAMED_ROWS)) as axes:
        axes.imshow(
            cells,
            cmap=ListedColormap([OUTCOME_COLOURS[outcome] for outcome in Participation]),
            vmin=0,
            vmax=len(Participation) - 1,
            aspect="auto",
            interpolation="none",
            extent=(0.5, last + 0.5, len(names) - 0.5, -0.5),
        )
        rows = range(0, len(names), -(-len(names) // MAX_NAMED_ROWS))
        axes.set_yticks(rows, [printable(names[row], 32) for row in rows], parse_math=False)
        axes.tick_params(axis="y", length=0)
        axes.grid(False)
        if len(names) <= MAX_NAMED_ROWS:
            axes.hlines(np.arange(len(names)) + 0.5, 0.5, last + 0.5, colors="white")
        if last <= 2 * MAX_MARKED_POINTS:
            axes.vlines(np.arange(last) + 0.5, -0.5, len(names) - 0.5, colors="white")
        return _svg(axes)


def confusion(matrix: NDArray[np.float64], names: Sequence[str]) -> bytes:
    """Draw a confusion matrix, with each cell shaded by its share of the true class."""
    with _chart(4.6, 3.4) as axes, np.errstate(all="ignore"):
        shares = np.nan_to_num(matrix / matrix.sum(axis=1, keepdims=True))
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        ticks = range(0, len(names), -(-len(names) // MAX_NAMED_CLASSES))
        labels = [names[tick] for tick in ticks]
        angle = 90 if len("".join(labels)) > 40 else 0
        axes.set_xticks(ticks, labels, parse_math=False, rotation=angle)
        axes.set_yticks(ticks, labels, parse_math=False)
        axes.set(xlabel="Predicted", ylabel="True")
        axes.grid(False)
        if len(names) <= MAX_COUNTED_CLASSES:
            for (row, column), count in np.ndenumerate(matrix):
                colour = "white" if shares[row, column] > 0.5 else "black"
                axes.text(column, row, f"{count:.6g}", color=colour, ha="center", va="center")
        return _svg(axes)


def roc(false_alarms: NDArray[np.float64], recall: NDArray[np.float64]) -> bytes:
    """Draw an SVG chart with a ROC curve for each of the first 8 classes.

    `false_alarms` and `recall` are the false and the true positive rates, with a row for each
    threshold and a column for each class.
    """
    with _unit_square("False positive rate", "True positive rate") as axes:
        for x, y, colour in zip(false_alarms.T, recall.T, JOB_COLOURS, strict=False):
            axes.plot(x, y, color=colour)
        return _svg(axes)


def calibration(curves: Sequence[Sequence[CalibrationPoint]]) -> bytes:
    """Draw an SVG chart with a calibration curve for each of the first 8 classes.

    A single curve also gets a bar for each point's confidence interval.
    """
    with _unit_square("Predicted probability", "Observed share") as axes:
        for curve, colour in zip(curves, JOB_COLOURS, strict=False):
            x, y = [point.predicted for point in curve], [point.observed for point in curve]
            axes.plot(x, y, color=colour, marker="o", markersize=3, linewidth=1)
            if len(curves) == 1:
                low, high = np.transpose([point.interval for point in curve])
                axes.vlines(x, low, high, color=colour, alpha=0.4)
        return _svg(axes)


def forest(
    names: Sequence[str], effects: NDArray[np.float64], texts: Sequence[str], *, is_ratio: bool
) -> bytes:
    """Draw a forest plot: a row for each name, with its estimate, its interval, and both as text.

    Ratios are on a logarithmic axis.
    """
    effects = np.clip(effects, 1 / LARGEST_DRAWN if is_ratio else -LARGEST_DRAWN, LARGEST_DRAWN)
    with _named_rows(names) as axes:
        rows, colour = np.arange(len(names)), JOB_COLOURS[0]
        axes.axvline(int(is_ratio), color="#8b949e", linewidth=1)
        axes.hlines(rows, effects[:, 1], effects[:, 2], color=colour)
        axes.plot(effects[:, 0], rows, "s", color=colour, markersize=4)
        if is_ratio:
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            if high < LOGARITHMIC_RATIO * low:
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        beside = axes.secondary_yaxis("right")
        beside.set_yticks(rows, texts)
        beside.tick_params(length=0)
        beside.spines[:].set_visible(False)
        return _svg(axes)


def shares(names: Sequence[str], values: ArrayLike) -> bytes:
    """Draw a bar for each name's share of a whole."""
    with _named_rows(names) as axes:
        bars = axes.barh(range(len(names)), values, color=JOB_COLOURS[0])
        axes.bar_label(bars, fmt="{:.1%}", padding=3)
        axes.margins(x=0.1)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        return _svg(axes)


def survival(curves: Sequence[NDArray[np.float64]]) -> bytes:
    """Draw the first 8 survival curves. Each has rows of (time, survival, low, high)."""
    with _chart(6.4, 3.0) as axes:
        for steps, colour in zip(curves, JOB_COLOURS, strict=False):
            times, middle, low, high = np.vstack([(0, 1, 1, 1), steps]).T
            axes.fill_between(times, low, high, step="post", color=colour, alpha=0.18, linewidth=0)
            axes.step(times, middle, where="post", color=colour)
        axes.xaxis.set_major_locator(AutoLocator())
        axes.set(xlabel="Time", ylabel="Survival", xlim=0, ylim=(0, 1.02))
        return _svg(axes)


@contextmanager
def _named_rows(names: Sequence[str]) -> Iterator[Axes]:
    """Yield axes with a row for each name, from the top down."""
    with _chart(6.4, 0.5 + 0.19 * len(names)) as axes:
        axes.set_yticks(range(len(names)), [printable(n, 40) for n in names], parse_math=False)
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(AutoLocator())
        axes.set(xlabel="", ylim=(len(names) - 0.5, -0.5))
        yield axes


@contextmanager
def _unit_square(x_label: str, y_label: str) -> Iterator[Axes]:
    """Yield axes from 0 to 1, with the diagonal drawn."""
    with _chart(2.5, 2.2) as axes:
        axes.plot((0, 1), (0, 1), color="#8b949e", linestyle=":")
        axes.set_xticks(np.linspace(0, 1, 6))
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes


@contextmanager
def _chart(width_inches: float, height_inches: float) -> Iterator[Axes]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rc("font", size=8)
        # Fixed, so that the same history gives the same page.
        matplotlib.rc("svg", hashsalt="report")
        axes = Figure((width_inches, height_inches), layout="constrained").add_subplot()
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.grid(axis="y", color="#e3e6ea")
        axes.set(xlabel="Round", axisbelow=True)
        axes.xaxis.set_major_locator(
            MaxNLocator("auto", steps=[1, 2, 5], integer=True, min_n_ticks=1)
        )
        yield axes


def _drawable(values: ArrayLike) -> NDArray[np.float64]:
    return np.clip(np.asarray(values, np.float64), -LARGEST_DRAWN, LARGEST_DRAWN)


def _line(
    axes: Axes, rounds: list[int], values: ArrayLike, colour: str, is_dashed: bool = False
) -> None:
    marker = "o" if len(rounds) <= (1 if is_dashed else MAX_MARKED_POINTS) else ""
    style, width = ("--", 1) if is_dashed else ("-", 1.5)
    axes.plot(
        rounds,
        values,
        color=colour,
        marker=marker,
        markersize=2.5,
        linestyle=style,
        linewidth=width,
    )


def _choose_scale(axes: Axes, drawn: Sequence[NDArray[np.float64]]) -> None:
    values = np.concatenate(drawn)
    if values.min() > 1 / LARGEST_DRAWN and values.max() > LOGARITHMIC_RATIO * values.min():
        axes.set_yscale("log")


def _svg(axes: Axes) -> bytes:
    buffer, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
