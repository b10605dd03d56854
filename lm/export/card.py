"""An export's model card. The user's words in it, which are classes and names of parts, stay within code."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lm.config import Config
from lm.data.text.tokenizer import Tokenizer
from lm.inference.checkpoint_engine import CheckpointEngine
from lm.runs.folder import StoredModel

FIGURES = (
    "loss",
    "perplexity",
    "word_perplexity",
    "bits_per_byte",
    "accuracy",
    "tokens",
    "examples",
)
LINES = (
    "The ferry leaves at 9, and it is never late.",
    "total = sum(x * x for x in range(10))",
    "Паром уходит утром. 船は朝に出ます。",
)
FRONT_MATTER = """---
library_name: lstm-lm
pipeline_tag: {}
---
"""
NEEDS_CODE = """
Its cell or head is its author's own. All but its ONNX model needs that code, and `--trust_code`.
"""
LANGUAGE_MODEL = (
    "language model",
    "text-generation",
    'print(model.score("A line of text.").log_prob, model.generate("Once"))',
    "Read `eos_id` from a zero state, and then the line's `ids`. `token_log_probs` are those of each id, and "
    "last of `eos_id`. `log_prob` is their sum.",
)
CLASSIFIER = (
    "text classifier",
    "text-classification",
    'print(model.classify("A line of text.").label)',
    "Read `eos_id` from a zero state, then the line's `ids`, and `eos_id` again. `log_probs` are then those of "
    "the classes, in the order of `classes` in `export.json`.",
)


def figures(validation: Mapping[str, Any]) -> dict[str, float]:
    """Those that may be handed on. A mix's validation also names its sources."""
    return {name: validation[name] for name in FIGURES if validation.get(name) is not None}


def _table(rows: Mapping[str, object]) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {k} | {v} |" for k, v in rows.items())])


def _tokenizer(tokenizer: Tokenizer) -> str:
    kind = {"word": "words", "char": "characters"}.get(tokenizer.kind, "SentencePiece pieces")
    rewrites = ", after the rules in `tokenizer.json`" if tokenizer.rules else ""
    return f"{len(tokenizer):,} {kind}{rewrites}"


def text(
    config: Config,
    engine: CheckpointEngine,
    tokenizer: Tokenizer,
    classes: Sequence[str],
    saved: StoredModel,
) -> str:
    noun, tag, use, reading = LANGUAGE_MODEL if engine.is_language_model else CLASSIFIER
    model = config.model
    weights = sum(value.shape.num_elements() for value in engine.params.values())
    facts = {
        "Parameters": f"{weights:,}, or {4 * weights / 1e6:,.1f} MB in float32",
        "Layers": f"`{model.cell}` of {', '.join(map(str, model.layers))} units",
        "Embedding": model.embedding_size,
        **({"Classes": len(classes)} if classes else {"Softmax": f"`{model.softmax}`"}),
        "Tokenizer": _tokenizer(tokenizer),
        "`eos_id`": tokenizer.eos,
        "Training steps": f"{saved.step:,}",
    }
    validation = {f"`{name}`": f"{round(x, 4):,}" for name, x in saved.validation.items()}
    examples = ({"text": line} | engine.worked_example(line, tokenizer) for line in LINES)
    return f"""{FRONT_MATTER.format(tag)}
# A recurrent {noun}

It was trained with lstm-lm.

{_table(facts)}

## Validation

On text that was held out of its training. Losses are in nats.

{_table(validation)}

## Using it

`MODEL` is this folder, an archive of it, or the URL of either.

```python
import lm

model = lm.load("MODEL")
{use}
```

To fine-tune it, or to write it in another format:

    lstm-lm --load_model=MODEL --data_root=TEXT
    lstm-lm --logdir=MODEL --mode=export --export.formats=litert --export.folder=NEW
{NEEDS_CODE * bool(model.users_parts)}
## Checking a port

`model.safetensors` has the weights, and `export.json` the settings. An id is a token's place in `tokens` of
`tokenizer.json`. {reading}
A port in float32 should agree within 0.001 on each.

```json
{chr(10).join(json.dumps(each, ensure_ascii=False) for each in examples)}
```
"""
