"""The README's chart."""

from matplotlib import rc_context
from matplotlib.figure import Figure

GREY, BLUE = "#9aa4b1", "#1f6feb"


def draw_chart(counts, path):
    """`counts` has, for each model, the columns of the table of graph breaks."""
    before, ignoring, after, _, published = map(sum, zip(*counts.values(), strict=True))
    bars = {
        "Original code": before,
        "Dynamo's ignore_logging_functions\n(drops the messages)": ignoring,
        "GraphMend (published)": published,
        "compilefix": after,
    }
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), bars.values(), height=0.62, color=[GREY, GREY, GREY, BLUE])
    axes.bar_label(drawn, padding=4)
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Graph breaks left in {len(counts)} transformers models (fewer is better)")
    with rc_context({"svg.hashsalt": "compilefix"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
