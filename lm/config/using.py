"""The settings for using a trained model."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from lm.util.setting import Group, In, Is, Needs, Rate, Unless, when

MOST_SUGGESTIONS = 100
Suggestions = Annotated[int, Field(ge=1, le=MOST_SUGGESTIONS)]
RUNNING_TEXT = when("data.sentences", False)
SIDE_BY_SIDE = Needs(
    "eval.carry_state, and eval.dynamic=false", lambda c: c.eval.carry_state and not c.eval.dynamic
)
CACHED, DYNAMIC = when("eval.cache_size"), when("eval.dynamic")
DRAWN = Needs("a temperature above 0", lambda c: c.generate.temperature)


class Eval(Group):
    carry_state: Annotated[bool, In.VALIDATING, Is.EXPORTED, RUNNING_TEXT] = True
    """Carry the state between windows; false starts every window from zero"""
    bptt: Annotated[
        PositiveInt | None,
        In.VALIDATING,
        Is.EXPORTED,
        RUNNING_TEXT,
        when("eval.carry_state", False),
    ] = None
    """Without carried state: the windows' length, if not the training one"""
    streams: Annotated[PositiveInt, In.VALIDATING, Is.EXPORTED, RUNNING_TEXT, SIDE_BY_SIDE] = 16
    """The split is read as this many streams, whatever the hardware"""
    keystrokes: Suggestions | None = None
    """Also type the text with so many suggestions of words, and give the share of keystrokes saved"""
    cache_size: Annotated[int, Field(ge=0, le=100_000), Is.COMMON] = 0
    """Tokens in the neural cache, for --mode=eval; 0 is off"""
    cache_theta: Annotated[NonNegativeFloat | None, Is.OWN, CACHED] = None
    """The cache's sharpness; unset, it is tuned on the validation split"""
    cache_lambda: Annotated[Rate | None, Is.OWN, CACHED] = None
    """The cache's share of the mixture; unset, it is tuned"""
    dynamic: bool = False
    """Dynamic evaluation, for --mode=eval"""
    dynamic_window: Annotated[PositiveInt, DYNAMIC] = 32
    """Tokens between dynamic evaluation's updates"""
    dynamic_rate: Annotated[NonNegativeFloat | None, Is.OWN, DYNAMIC] = None
    """Dynamic evaluation's learning rate; unset, it is tuned on the validation split"""
    dynamic_decay: Annotated[Rate | None, Is.OWN, DYNAMIC] = None
    """Dynamic evaluation's pull toward the trained weights; unset, it is tuned"""
    dynamic_limit: Annotated[PositiveFloat | None, Is.OWN, DYNAMIC] = None
    """The most that dynamic evaluation's update moves a weight; unset, it is tuned"""


class Generate(Group):
    prompts: Annotated[tuple[str, ...], Unless(("input", "prompt"))] = ("",)
    """Texts to continue, when neither --prompt nor --input is given"""
    max_tokens: Annotated[PositiveInt, Is.COMMON] = 100
    """Tokens to add to each prompt"""
    temperature: Annotated[NonNegativeFloat, Is.COMMON] = 1.0
    """Divides the log-probabilities before the draw; 0 is greedy"""
    top_k: Annotated[PositiveInt | None, DRAWN] = None
    """Draw among this many likeliest tokens"""
    top_p: Annotated[float, Field(gt=0, le=1), DRAWN] = 1.0
    """Draw among the fewest tokens that hold this much probability"""
    stop_at_eos: bool = False
    """Stop at the first end of line"""
    start_of_line: bool = True
    """Read an end of line before the prompt"""


class Complete(Group):
    k: Annotated[Suggestions, Is.COMMON] = 3
    """Words to suggest"""
    block: Annotated[str | None, Is.OWN] = None
    """A file with a word or a phrase on each line, which is never suggested"""


class Score(Group):
    format: Annotated[Literal["json", "table"] | None, In.SCORING] = None
    """score prints json, or a table of surprisals. rescore prints `ID words`, or with json each best record"""
    tokens: Annotated[bool, In.SCORE] = True
    """Give each token's log-probability too"""
    carry_state: Annotated[bool | None, In.SCORE] = None
    """A record's lines are the context of its later ones; unset, they are if they were in training"""
    pair: Annotated[tuple[str, str] | None, In.SCORE, Is.UNEXPORTED] = None
    """Score these two fields, as in good,bad, and give the share of records whose first is likelier"""
    against: Annotated[str | None, In.SCORE, Is.UNEXPORTED] = None
    """Another run or export. Each result gets the difference in bits a byte: this model's less that one's"""
    lm_weight: float | None = None
    """The weight of the model's log-probability; unset, each weight is the tuned one or else a default"""
    length_bonus: float | None = None
    """Added for each word"""
    unknown_penalty: float | None = None
    """Taken off for each word that training never saw"""
    graph_weight: float | None = None
    """The weight of the recogniser's own language model, in Kaldi's lists"""
    ngram: Annotated[str | None, Is.UNEXPORTED] = None
    """An n-gram model, as an ARPA file or in KenLM's binary form, whose score is added"""
    ngram_weight: float | None = None
    """The weight of the n-gram model's log-probability"""
    frequency_discount: float | None = None
    """How much of the log-probability that the tokens have by frequency alone is taken off"""
    bigram_discount: float | None = None
    """How much of the log-probability that each token has after only the one before it is taken off"""
    beam: Annotated[float, Field(gt=0)] | None = None
    """Faster, and not exact: leave out what a bigram estimate puts this many nats behind, such as 5"""


ExportFormat = Literal[
    "savedmodel",
    "keras",
    "litert",
    "litert_int8",
    "onnx",
    "onnx_int8",
    "sherpa_offline",
    "sherpa_online",
]


class Export(Group):
    formats: Annotated[tuple[ExportFormat, ...] | None, Is.COMMON] = None
    """Any of savedmodel, keras, litert, litert_int8, onnx, onnx_int8, sherpa_offline and sherpa_online;
    unset, all that can be written"""
    tokens: str | None = None
    """A sherpa-onnx recogniser's tokens.txt, whose ids the two sherpa formats use"""
    folder: str | None = None
    """Where to write; unset, export/ in the run folder"""
    check: str | None = None
    """A file of private lines or records, in any form that --input reads. Nothing is exported if a
    file would hold one, or the model recites one"""
    keep_replacements: bool = False
    """Ship the tokenizer.replacements that spell out text, which is often what they were to hide"""
    drop_replacements: bool = False
    """Leave those replacements out, and apply them to the export's input yourself"""
