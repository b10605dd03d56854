"""report.html: one self-contained page about a run. The templates escape all that is put into them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from lm.config import Config
from lm.config.files import as_source
from lm.runs import metrics
from lm.runs.charts import Series, chart
from lm.runs.folder import RunFolder
from lm.storage import write_text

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
        return {
            split: [
                (x["step"], turned(x[name]))
                for x in records
                if x["split"] == split and x.get(name) is not None
            ]
            for split in splits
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
