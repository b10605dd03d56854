"""Bad arguments in Python raise `lm.UserError`."""

import inspect

import numpy as np
import pytest

import lm

HALF = "w0 \ud83d"
BAD = """
model.complete(None) | text must be a string, and is None
model.complete(HALF) | half a surrogate pair at index 3
model.complete("w", block=[1]) | Item 1 of block
model.complete("w", 2.5) | k must be a whole number
model.score([None]) | Item 1 of text must be a string
model.score(["w0", HALF]) | Item 2 of text holds half
model.score(b"w0") | a string or a list of strings
model.score({"text": "w0"}) | a string or a list of strings
model.score_stream("w0 w1") | lines must be a list of strings
list(model.score_stream(iter(["w0", 1]))) | Item 2 of lines
model.score_records(["w0"]) | Item 1 of source must be a dict
list(model.score_records([{"text": HALF}])) | half a surrogate pair
model.score_records([], against="run") | an lm.LanguageModel or None
model.decode([-1]) | from 0 up
model.decode([10**6]) | Ids must be
model.step([0.5], model.initial_state()) | Ids must be whole
model.step([np.nan], model.initial_state()) | Ids must be whole
model.step([[0], [0, 1]], model.initial_state()) | an array of numbers
model.step(["w0"], model.initial_state()) | an array of numbers
model.initial_state(-1) | from 0 up
model.generate(seed=-1) | seed must be
model.evaluate(input="a\\0b") | a path
model.rescore([], lm_weight="much") | lm_weight
classifier.classify(HALF) | half a surrogate pair
classifier.evaluate("dev") | no dev split
lm.load(None) | run must be a path
lm.load(HALF) | run must be a path
lm.load("run", device="tpu") | 'auto' or 'gpu' or 'cpu'
lm.load("run", trust_code="no") | trust_code must be a bool
lm.load_config("quickstart", {1: 2}) | Unknown setting '1'
lm.train({"max_steps": 1}) | an lm.Config or a path
lm.train("quickstart", continue_learning="yes") | a bool or 'auto'
lm.train(lm.Config(logdir=tmp_path), train=3) | must hold strings
"""


@pytest.fixture(scope="module")
def model(spoken_run):
    return lm.load(spoken_run / "export")


@pytest.fixture(scope="module")
def classifier(classifier_run):
    return lm.load(classifier_run)


def test_the_message_names_the_argument_and_what_it_must_be(model, classifier, tmp_path):
    names = globals() | {"model": model, "classifier": classifier, "tmp_path": tmp_path}
    for call, message in (line.split(" | ") for line in BAD.strip().splitlines()):
        with pytest.raises(lm.UserError, match=message):
            eval(call, names)


def test_every_parameter_of_every_public_function_is_checked(model, classifier):
    functions = [lm.load, lm.load_config, lm.train]
    for each in (model, classifier):
        members = inspect.getmembers(type(each), inspect.isfunction)
        functions += [getattr(each, x) for x, _ in members if x[0] != "_" and "_ctc" not in x]
    good = {"ids": [0], "state": model.initial_state(), "against": None}
    good |= {"lines": [], "texts": []}
    for function in (x for x in functions if x != model.classify):
        parameters = inspect.signature(function).parameters
        named = {k: x for k, x in parameters.items() if x.kind is not x.VAR_KEYWORD}
        required = {k: good.get(k, "w0") for k, x in named.items() if x.default is x.empty}
        for name in named.keys() - {"train", "valid", "test"}:
            with pytest.raises(lm.UserError, match=f"^{name} must be"):
                function(**required | {name: object()})


def test_numpys_values_and_other_iterables_do_as_pythons(model):
    lines = ["w0 w3", "w1"]
    for given in (tuple(lines), np.array(lines), iter(lines)):
        assert model.score(given) == model.score(lines)
    assert model.complete("w", np.int64(2), {"w1"}) == model.complete("w", 2, "w1")
    assert model.decode(np.array(model.encode("w0 w3"))) == "w0 w3"
    assert model.generate(seed=np.int32(1), top_p=np.float32(0.5)) == model.generate(
        seed=1, top_p=0.5
    )
