"""From recordings to an error rate, with Whisper's ten best hypotheses and rescoring.

    python examples/speech/whisper_lists.py RUN/export TUNING_RECORDINGS TEST_RECORDINGS

It works on a copy of the export, whose own weights may be for another recogniser.
"""

import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import recordings
import torch
import transformers

import lm

NAME, BEAM = "openai/whisper-tiny", 10
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MAX_SECONDS, TOKENS_A_SECOND = 30, 7


@functools.cache
def recogniser():
    network = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
    return transformers.WhisperProcessor.from_pretrained(NAME), network


@torch.inference_mode()
def hypotheses(audio):
    """Texts and their log-probabilities, the best first."""
    (processor, network), seconds = recogniser(), len(audio) / recordings.RATE
    if seconds > MAX_SECONDS:
        sys.exit(
            f"Whisper hears only {MAX_SECONDS} seconds at a time. Cut longer recordings at their pauses."
        )
    # Whisper's own `generate` would give the best one ten times. A length penalty would divide the scores.
    found = transformers.GenerationMixin.generate(
        network,
        **processor(audio, sampling_rate=recordings.RATE, return_tensors="pt"),
        decoder_input_ids=torch.tensor([processor.tokenizer.convert_tokens_to_ids(PROMPT)]),
        num_beams=BEAM,
        num_return_sequences=BEAM,
        length_penalty=0,
        max_length=20 + int(TOKENS_A_SECOND * seconds),
        output_scores=True,
        return_dict_in_generate=True,
    )
    texts = processor.batch_decode(
        found.sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return zip(texts, found.sequences_scores.tolist(), strict=True)


def lists(folder, model):
    """Many hypotheses differ only in punctuation. In the model's spoken form they are one, with the
    sum of their probabilities."""
    records = []
    for key in recordings.references(folder):
        merged = {}
        for written, score in hypotheses(recordings.audio(folder, key)):
            spoken = model.rewrite(written).strip()
            merged[spoken] = float(np.logaddexp(merged.get(spoken, -np.inf), score))
        records += [
            {"id": key, "rank": rank, "text": text, "acoustic_score": score}
            for rank, (text, score) in enumerate(merged.items(), 1)
        ]
    return records, Path(folder, "references.txt")


def main(export, tuning, test):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(
            export, folder, ignore=shutil.ignore_patterns("rescoring.json"), dirs_exist_ok=True
        )
        model = lm.load(folder)
        heard = lists(test, model)
        untuned = model.rescore(*heard).error_rates["wer_after"]
        model.rescore(*lists(tuning, model), tune=True)
        best, weights, rates = model.rescore(*heard)
    print(*(each["text"] for each in best), sep="\n")
    print(json.dumps(rates | {"wer_untuned": untuned, "weights": weights}))


if __name__ == "__main__":
    main(*sys.argv[1:])
