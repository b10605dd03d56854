"""`decode_ctc` against pyctcdecode with a KenLM model, on wav2vec 2.0's output: errors, and time in turns.

    python -m benchmarks.decoding EXPORT ARPA TUNING TEST [OTHER_CHECKOUT OTHER_EXPORT]

TUNING and TEST are folders of recordings, as examples/speech reads them. With another checkout, its
`for_pyctcdecode` is timed too. It needs what those examples need, and kenlm, pygtrie and pyctcdecode.
"""

import itertools
import json
import logging
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import pyctcdecode

import lm
from benchmarks.common import result_of, seconds
from lm.trained.language_model import BEAM

ROUNDS, FEW = 3, 100
GRID = {"alpha": (0.1, 0.2, 0.3, 0.5, 0.7), "beta": (-1, 0.5, 2), "unk_score_offset": (-10, -5, -2)}
OTHER = """
import json, sys, time
import lm, numpy as np, pyctcdecode
export, path, labels, weights, beam = sys.argv[1:]
weights = {k: x for k, x in json.loads(weights).items() if k != "frequency_discount"}
scorer = lm.load(export).for_pyctcdecode(**weights)
decoder = pyctcdecode.BeamSearchDecoderCTC(pyctcdecode.Alphabet.build_alphabet(json.loads(labels)), scorer)
frames, start = list(np.load(path).values()), time.perf_counter()
texts = [decoder.decode(x, beam_width=int(beam)) for x in frames]
print(json.dumps({"seconds": time.perf_counter() - start}))
"""


def heard(folder):
    """wav2vec 2.0's output is kept in the folder."""
    if not (kept := Path(folder, "wav2vec2.npz")).exists():
        sys.path.append("examples/speech")
        import wav2vec2_ctc

        frames, said = wav2vec2_ctc.heard(folder)
        np.savez(kept, *frames, said=said, labels=wav2vec2_ctc.recogniser()[2])
    arrays = dict(np.load(kept))
    said, labels = arrays.pop("said").tolist(), arrays.pop("labels").tolist()
    return list(arrays.values()), said, labels


def decoded(decoder, frames, beam=BEAM):
    return [decoder.decode(each, beam_width=beam) for each in frames]


def tuned_kenlm(arpa, labels, frames, said):
    decoder = pyctcdecode.build_ctcdecoder(labels, arpa)

    def errors(values):
        decoder.reset_params(**dict(zip(GRID, map(float, values), strict=True)))
        return jiwer.wer(said, decoded(decoder, frames))

    best = min(itertools.product(*GRID.values()), key=errors)
    print("KenLM's weights:", dict(zip(GRID, best, strict=True)), f"{100 * errors(best):.2f}")
    return decoder


def gain_interval(said, theirs, ours):
    """Of the error rate, in points, by resampling utterances."""
    words = np.array([len(x.split()) for x in said])
    gains = words * [
        jiwer.wer(x, a) - jiwer.wer(x, b) for x, a, b in zip(said, theirs, ours, strict=True)
    ]
    draws = np.random.default_rng(0).integers(len(said), size=(2000, len(said)))
    return np.percentile(100 * gains[draws].sum(1) / words[draws].sum(1), [2.5, 97.5]).round(2)


def against_a_checkout(checkout, export, ours, in_int8, frames, labels, weights):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "frames.npz"), *frames)
        os.environ["PYTHONPATH"] = checkout
        command = [
            sys.executable,
            "-P",
            "-c",
            OTHER,
            export,
            path,
            json.dumps(labels),
            json.dumps(weights),
            BEAM,
        ]
        for _ in range(ROUNDS):
            theirs = result_of(*command)["seconds"]
            times = {
                "for a list": seconds(partial(ours, frames)),
                "in int8": seconds(partial(in_int8, frames)),
                "one by one": seconds(lambda: [*map(ours, frames)]),
            }
            leads = ", ".join(f"{theirs / x:.1f} x ours {name}" for name, x in times.items())
            print(f"The other checkout: {theirs:.1f} s, which is {leads}")


def main(export, arpa, tuning, test, *other):
    logging.getLogger("pyctcdecode").setLevel("ERROR")
    model, (frames, said, labels) = lm.load(export), heard(tuning)
    kenlm, weights = tuned_kenlm(arpa, labels, frames, said), model.tune_ctc(frames, labels, said)
    print("Our weights:", weights)
    frames, said, _ = heard(test)
    ours = partial(model.decode_ctc, labels=labels, **weights)
    ways = {
        "No language model": partial(decoded, pyctcdecode.build_ctcdecoder(labels)),
        "KenLM": partial(decoded, kenlm),
        "KenLM, beam 100": partial(decoded, kenlm, beam=100),
        "decode_ctc, untuned": partial(model.decode_ctc, labels=labels),
        "decode_ctc": ours,
        "decode_ctc, int8": partial(
            lm.load(export, int8=True).decode_ctc, labels=labels, **weights
        ),
    }
    texts = {name: way(frames) for name, way in ways.items()}
    rounds = [
        {name: seconds(partial(way, frames)) for name, way in ways.items()} for _ in range(ROUNDS)
    ]
    print(
        f"{len(said)} utterances, {sum(len(x.split()) for x in said)} words, {sum(map(len, frames)) / 50:.0f} s"
    )
    for name, found in texts.items():
        time = statistics.median(x[name] for x in rounds)
        print(f"| {name} | {100 * jiwer.wer(said, found):.2f} | {time:.1f} s |")
    print(
        "The gain on KenLM, with 95% confidence:",
        gain_interval(said, texts["KenLM"], texts["decode_ctc"]),
    )
    if other:
        against_a_checkout(*other, ours, ways["decode_ctc, int8"], frames[:FEW], labels, weights)


if __name__ == "__main__":
    main(*sys.argv[1:])
