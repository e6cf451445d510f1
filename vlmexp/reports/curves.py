"""The training and validation curves of a comparison."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vlmexp.reports.comparison import Comparison

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c564b", "#555555", "#bcbd22")
MOST_POINTS = 300  # a longer curve is averaged down to this


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def curves(comparison: Comparison) -> Figure:
    """A line for each run, in its entry's colour."""
    names = ["train/loss", *(name for name in comparison.metrics if name.startswith("val/"))][:4]
    figure = Figure(figsize=(3.6 * len(names), 2.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        is_training = name == "train/loss"
        for index, entry in enumerate(comparison.entries):
            for seed, member in enumerate(entry.group.members):
                rows = [row for row in (member.steps if is_training else member.evaluations) if name in row]
                width = -(-len(rows) // MOST_POINTS) or 1
                spans = [rows[start : start + width] for start in range(0, len(rows), width)]
                steps, values = (
                    [sum(row[key] for row in span) / len(span) for span in spans] for key in ("step", name)
                )
                style = ("-" if member.result else ":") + ("" if is_training else "o")
                axes.plot(
                    steps, values, style, color=colour(index), lw=1.2, ms=3.5, label=None if seed else entry.label
                )
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    lines, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside right upper", frameon=False, fontsize=8, ncols=1 + len(lines) // 12)
    return figure
