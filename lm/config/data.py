"""The settings of the text, of its tokens, and of a classifier."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from lm.util.setting import FOR_TOKENS, MAX_VOCABULARY, Fraction, Group, In, Is, Needs, Regex, when

# The classifier's settings.


FOR_CLASSES = when("task", "classifier")


class Classification(Group):
    pooling: Annotated[
        tuple[Literal["last", "mean", "max"], ...],
        Field(min_length=1),
        In.STEPS | In.EVAL | In.INFER | In.EXPORT,
        Is.FIXED | Is.TRAINED_IN,
    ] = (
        "last",
        "mean",
        "max",
    )
    """What the classes are read from: any of the last, mean and max of the top layer's outputs"""
    max_tokens: PositiveInt = 2048
    """Of a longer text, training reads only this many at the end. In use all of it is read"""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer, and last the word vectors, learns at this share of the rate of what is above it"""


# The settings of the text, and of how it is cut into tokens.

MAX_SOURCES = 1000
Name = Annotated[str, Field(min_length=1), BeforeValidator(str)]
VocabularySize = Annotated[int, Field(ge=3, le=MAX_VOCABULARY)]
OF_FILES = Is.FILES | Is.ADDRESS | Is.OWN | Is.LOCAL
FORMER_SPLITS = {"hold_out": "end", "max_overlap": 1.0}
"""How a run of format 1 or 2 got its splits, and gets them again."""
FROM_FILES = Needs("data_root", lambda c: c.names_text, In.PREPARING)
LEARNT_HERE = Needs(
    "a vocabulary that is learnt here, and not given in a file",
    lambda c: not (c.tokenizer.vocabulary or c.tokenizer.model),
)
IN_A_LANGUAGE = Needs(
    "tokenizer.split_sentences or tokenizer.spell_out",
    lambda c: c.tokenizer.split_sentences or c.tokenizer.spell_out,
)


class Data(Group):
    train: Annotated[str | None, In.PREPARING, OF_FILES, FROM_FILES] = None
    """Glob for the training files inside data_root; unset, they are found by name"""
    valid: Annotated[str | None, In.PREPARING, OF_FILES, FROM_FILES] = None
    """Glob for the validation files"""
    test: Annotated[str | None, In.PREPARING, OF_FILES, FROM_FILES] = None
    """Glob for the test files"""
    mix: Annotated[
        Annotated[dict[Name, PositiveFloat], Field(min_length=1, max_length=MAX_SOURCES)] | None,
        In.PREPARING,
        OF_FILES,
    ] = None
    """Several corpora with their shares of the training tokens, as in {"general/": 0.8, "clinic.txt": 0.2}"""
    text_field: Annotated[
        str,
        In.ALL & ~In.RESCORE,
        Is.READING | Is.OWN,
        FROM_FILES,
        when("export.check", modes=In.EXPORT),
    ] = "text"
    """The field or column that holds the text in JSON Lines, CSV, TSV, parquet and TFRecords"""
    label_field: Annotated[
        str, In.PREPARING | In.EVAL | In.INFER, Is.READING | Is.OWN | Is.EXPORTED, FOR_CLASSES
    ] = "label"
    """The field or column that holds the class"""
    label_pattern: Annotated[
        Regex | None, In.PREPARING | In.EVAL, Is.READING | Is.OWN, FOR_CLASSES
    ] = None
    """With a file for each text: its class is this pattern's first group in its path, not its folder"""
    valid_share: Annotated[float, Field(gt=0, le=0.5), In.PREPARING, Is.OWN, FOR_CLASSES] = 0.1
    """Without a validation split, a classifier holds out this share of each class"""
    sentences: Annotated[
        bool, In.STEPS | In.USING & ~In.RESCORE, Is.TRAINED_IN | Is.EXPORTED, FOR_TOKENS
    ] = False
    """Reset the state at each line, in training and evaluation"""
    carry_state: Annotated[bool, FOR_TOKENS] = True
    """Carry the state from one training window to the next"""
    shuffle: Annotated[bool, FOR_TOKENS] = False
    """Shuffle the windows each epoch; needs data.carry_state=false"""
    random_offset: Annotated[bool, FOR_TOKENS] = True
    """Start each epoch at another place in the corpus"""
    varied_windows: Annotated[bool, FOR_TOKENS] = False
    """Vary the window length around bptt, and the learning rate with it (AWD-LSTM)"""
    max_train_tokens: Annotated[PositiveInt | None, Is.OWN, FOR_TOKENS] = None
    """Use only the start of the training split"""
    max_valid_tokens: Annotated[PositiveInt | None, In.VALIDATING, Is.OWN, FOR_TOKENS] = None
    """Use only the start of the validation split"""
    max_held_out_bytes: Annotated[PositiveInt, In.PREPARING, Is.OWN, FOR_TOKENS, FROM_FILES] = (
        2_000_000
    )
    """A split that is held out of the text takes a twentieth, and at most this much"""
    hold_out: Annotated[Literal["blocks", "end"], In.PREPARING, Is.OWN] = "blocks"
    """Running text without splits gives them in blocks from all over it, or from its end"""
    max_overlap: Annotated[Fraction, In.PREPARING, Is.OWN] = 0.1
    """Refuse a given split if more of it is in the training text; 1 also leaves copies of our own splits"""

    @model_validator(mode="after")
    def _shuffled_windows_are_alike(self) -> Self:
        if self.shuffle and (self.carry_state or self.varied_windows):
            raise ValueError("shuffle needs data.carry_state=false and data.varied_windows=false")
        return self

    @model_validator(mode="after")
    def _sources_have_their_own_splits(self) -> Self:
        if self.mix and (self.train or self.valid or self.test):
            raise ValueError(
                "each source of data.mix has its own splits, so drop data.train, data.valid and data.test"
            )
        return self


class Tokenization(Group):
    kind: Annotated[Literal["word", "char", "sentencepiece"], Is.COMMON] = "word"
    """How text is cut into tokens"""
    min_count: Annotated[PositiveInt, when("tokenizer.kind", "word", "char"), LEARNT_HERE] = 1
    """Rarer words or characters become <unk>"""
    vocab_size: Annotated[VocabularySize | None, Is.COMMON, LEARNT_HERE] = None
    """The most words or characters to keep; SentencePiece's exact size (unset: up to 8,000)"""
    hard_vocab_limit: Annotated[
        bool, when("tokenizer.kind", "sentencepiece"), when("tokenizer.vocab_size")
    ] = True
    """With false, a text that has too few pieces for vocab_size gets fewer, and a large alphabet more"""
    vocabulary: Annotated[str | None, Is.OWN | Is.UNEXPORTED] = None
    """A file with one word a line, to use as the vocabulary"""
    algorithm: Annotated[
        Literal["unigram", "bpe"], when("tokenizer.kind", "sentencepiece"), LEARNT_HERE
    ] = "unigram"
    """SentencePiece's algorithm"""
    model: Annotated[str | None, Is.OWN | Is.UNEXPORTED] = None
    """A SentencePiece model to use in place of training one"""
    replacements: Annotated[tuple[tuple[Regex, str], ...], Is.UNEXPORTED] = ()
    """(pattern, replacement) pairs applied to the text first"""
    split_sentences: Annotated[bool, FOR_TOKENS] = False
    """Read a corpus as running text, and put each sentence on a line of its own"""
    spell_out: bool = False
    """Write numbers as words; in English also titles such as Mr., and signs such as % and $"""
    drop_punctuation: bool = False
    """Keep only letters, digits and the apostrophes within words"""
    case: Literal["keep", "upper", "lower"] = "keep"
    """Fold the text's letter case"""
    language: Annotated[str, Field(pattern=r"^[a-z]{2,3}(_[A-Z]{2})?$"), IN_A_LANGUAGE] = "en"
    """The language's code, for split_sentences and spell_out"""

    @model_validator(mode="after")
    def _files_fit_the_kind(self) -> Self:
        if self.model and self.kind != "sentencepiece":
            raise ValueError("tokenizer.model needs tokenizer.kind=sentencepiece")
        if self.vocabulary and self.kind != "word":
            raise ValueError("tokenizer.vocabulary needs tokenizer.kind=word")
        return self
