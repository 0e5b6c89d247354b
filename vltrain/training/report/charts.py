"""A run's metrics as pictures."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from vltrain.training.report.rows import Row

_TITLES = {"loss": "Loss", "tokens_per_s": "Throughput, tokens per second", "grad_norm": "Gradient norm"}
_TITLES |= {"lr": "Learning rate", "aux_loss": "Balancing loss", "mfu": "Model FLOPs utilisation"}
_TITLES |= {"memory_gb": "Peak memory, GB"}
_TITLES |= {"rewards": "Rewards", "logps": "Log-probabilities"}
_TRAINED = ("accuracy", "margin", "macro_f1", "mse", "correlation", "rewards", "logps", "sft_loss")
_POINTS, _MARKED_POINTS, _LINES, _LOAD_STEPS = 150, 20, 10, 20


class Chart(NamedTuple):
    title: str
    url: str


def charts(rows: Sequence[Row]) -> Iterator[Chart]:
    series: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        for name, value in row.items():
            if isinstance(value, float):
                series.setdefault(name, []).append((row["step"], value))
    evaluated = [name.split("/")[1] for name in series if name.startswith("eval/")]
    for name in dict.fromkeys(["loss", *evaluated, *_TRAINED, *_TITLES]):
        keys = [("training", name), ("validation", f"eval/{name}")]
        trained = [(key.partition("/")[2], key) for key in series if key.startswith(f"{name}/") and name in _TRAINED]
        parts = [(key.split("/", 2)[2], key) for key in series if key.startswith(f"eval/{name}/")]
        keys += [*trained, *((f"{label}, validation" if trained else label, key) for label, key in parts)]
        if lines := [(label, series[key], key.startswith("eval/")) for label, key in keys if key in series]:
            left_out = f", the first {_LINES} of {len(lines)} curves" if len(lines) > _LINES else ""
            yield Chart(_TITLES.get(name, name) + left_out, _curves(lines[:_LINES], from_zero=name == "lr"))
    if routed := [row for row in rows if any(name.startswith("expert_load/") for name in row)][-_LOAD_STEPS:]:
        yield Chart(f"Expert load in the last {len(routed)} steps; 1 is even", _expert_load(routed))


def _axes() -> Any:
    axes = Figure((4.8, 2.9), layout="constrained").add_subplot()  # which leaves room for any label
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return axes


def _curves(lines: Sequence[tuple[str, Sequence[tuple[int, float]], bool]], from_zero: bool) -> str:
    """Each line has its label, its points, and whether they are evaluations."""
    axes, drawn = _axes(), []
    for _, points, is_evaluated in lines:
        bounds = np.linspace(0, len(points), min(len(points), _POINTS) + 1).round().astype(int)
        runs = np.split(np.array(points), bounds[1:-1])
        steps, means = np.transpose([run.mean(0) for run in runs])
        marker = "o" if len(points) <= (_MARKED_POINTS if is_evaluated else 1) else ""
        drawn += axes.plot(steps, means, marker=marker, markersize=3, linewidth=1.3)
        if len(points) > _POINTS and not is_evaluated:  # a mean would hide a spike
            ends = np.transpose([(run[:, 1].min(), run[:, 1].max()) for run in runs])
            axes.fill_between(steps, *ends, color=drawn[-1].get_color(), alpha=0.25, linewidth=0)
    if from_zero:
        axes.set_ylim(0, 1.05 * axes.dataLim.ymax or 1)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _scientific(value)))
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    if [label for label, *_ in lines] != ["training"]:
        for text in axes.legend(drawn, [label[:30] for label, *_ in lines], fontsize="small").get_texts():
            text.set_parse_math(False)  # a column's value may hold $
    return _url(axes.figure)


def _scientific(value: float) -> str:
    """As a recipe writes a learning rate: 1.5e-4."""
    return np.format_float_scientific(value, precision=2, trim="-", exp_digits=1).replace(".e", "e") if value else "0"


def _expert_load(rows: Sequence[Row]) -> str:
    names = [name for name in rows[-1] if name.startswith("expert_load/")]
    load = np.array([[row[name] for name in names] for row in rows]).mean(0)
    axes = _axes()
    image = axes.imshow(load * load.shape[1], aspect="auto", vmin=0, interpolation="none")
    ticks = range(0, len(names), -(-len(names) // 8))
    axes.set_yticks(ticks, [names[tick].partition("/")[2] for tick in ticks])
    axes.set(xlabel="expert", ylabel="layer")
    axes.figure.colorbar(image)
    return _url(axes.figure)


def _url(figure: Figure) -> str:
    """As an image, nothing in it can run."""
    # Text is left to the browser, which has fonts for more scripts.
    with (
        matplotlib.rc_context({"svg.fonttype": "none"}),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        figure.savefig(
            content := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    # A path's numbers have six decimals, and are most of the file.
    svg = re.sub(rb'<path d="[^"]*"', lambda path: re.sub(rb"(\.\d)\d+| (?=\n)", rb"\1", path[0]), content.getvalue())
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
