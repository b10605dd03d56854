"""report.html: one self-contained page about a run."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from lm.config import Config
from lm.config.files import as_source
from lm.runs import metrics
from lm.runs.folder import RunFolder
from lm.storage import write_text

# Where a line chart's points and ticks go, in the 340 x 180 box that report.html draws.


Series = list[tuple[float, float]]
COLOURS = {"train": "#2a78d6", "valid": "#d9541e"}
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 180, 50, 18, 8, 20
MAX_POINTS = 500


class Line(NamedTuple):
    name: str
    colour: str
    points: list[tuple[str, str]]
    """The last one first."""


class Chart(NamedTuple):
    lines: list[Line]
    rows: list[tuple[str, str]]
    """Each tick's place and label."""
    columns: list[tuple[str, str]]


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 4
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def chart(lines: dict[str, Series], log: bool = False) -> Chart | None:
    lines = {
        name: [(step, math.log10(value) if log else value) for step, value in points]
        for name, points in lines.items()
        if points
    }
    if not lines:
        return None
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    last = max(1, *steps)
    margin = (max(values) - min(values)) * 0.05 or abs(values[0]) * 0.1 or 1
    low = min(values) - margin
    high = max(values) + margin

    def x(step: float) -> str:
        return f"{LEFT + step / last * (WIDTH - LEFT - RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{TOP + (high - value) / (high - low) * (HEIGHT - TOP - BOTTOM):.1f}"

    shown = {name: points[:: -(len(points) // MAX_POINTS + 1)] for name, points in lines.items()}
    return Chart(
        [
            Line(name, COLOURS[name], [(x(a), y(b)) for a, b in each])
            for name, each in shown.items()
        ],
        [(y(tick), _label(10 ** min(tick, 300) if log else tick)) for tick in _ticks(low, high)],
        [(x(tick), _label(tick)) for tick in _ticks(0, last)],
    )


# The templates escape all that is put into them.
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent.parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
FIGURES = {
    "perplexity": ("perplexity", ",.1f"),
    "bits_per_byte": ("bits per byte", ".3f"),
    "accuracy": ("accuracy", ".1%"),
}


class Page(NamedTuple):
    """A task's template, which extends report.html, and what shows the model at work."""

    template: str
    values: Mapping[str, Any]


def write_report(run: RunFolder, config: Config, page: Page, in_use: metrics.Record) -> Path:
    """`in_use` has the step of the checkpoint that a use would take, and any validation of it."""
    records = metrics.read(run.metrics)

    def curves(
        name: str, splits: Sequence[str], turned: Callable[[float], float] = float
    ) -> dict[str, Series]:
        having = [x for x in records if x.get(name) is not None]
        return {
            s: [(x["step"], turned(x[name])) for x in having if x["split"] == s] for s in splits
        }

    html = TEMPLATES.get_template(page.template).render(
        name=run.path.resolve().name,
        facts=_facts(records, in_use),
        settings=as_source(config),
        curves=curves,
        chart=chart,
        perplexity=metrics.perplexity,
        **page.values,
    )
    write_text(run.path / "report.html", html)
    return run.path / "report.html"


def _facts(records: list[metrics.Record], in_use: metrics.Record) -> dict[str, str]:
    train = [r for r in records if r.keys() >= {"tokens_per_second", "seconds"}]
    facts = {"steps": f"{records[-1]['step']:,}"} if records else {}
    facts["step of the checkpoint in use"] = f"{in_use['step']:,}"
    for key, (name, form) in FIGURES.items():
        if in_use.get(key) is not None:
            facts[f"its validation {name}"] = format(in_use[key], form)
    if train:
        speeds = sorted(record["tokens_per_second"] for record in train)
        facts["minutes of training"] = f"{train[-1]['seconds'] / 60:,.1f}"
        facts["median tokens/s"] = f"{speeds[len(speeds) // 2]:,.0f}"
    return facts
