"""`auto` against `lstm-sentencepiece` in equal minutes, and a 5-gram of the same pieces.

    python -m benchmarks.own_text FOLDER TEXT... [--minutes=2,10] [--lmplz=PATH]

Run it on an idle machine. All figures are validation bits a byte, on one split. `lstm-sentencepiece` and the
5-gram go with the first of the minutes. The 5-gram needs KenLM's `lmplz`, and the `ngram` extra.
"""

import argparse
import json
import math
import subprocess
import time
from pathlib import Path

from benchmarks.common import OURS, result_of
from lm.data.corpus.prepare import prepare
from lm.runs.folder import RunFolder


def trained(run, *flags):
    """Its best bits a byte, and the whole command's seconds once the corpus is prepared."""
    if not (kept := run.with_suffix(".json")).exists():
        result_of(*OURS, *flags, "--mode=prepare")
        began = time.perf_counter()
        result = result_of(*OURS, *flags, "--mode=train_eval", f"--logdir={run}")
        kept.write_text(json.dumps([result["best_bits_per_byte"], time.perf_counter() - began]))
    return "{:.3f} in {:.0f} s".format(*json.loads(kept.read_text()))


def five_gram(run, lmplz):
    """Modified Kneser-Ney. A piece that training never saw takes all of <unk>'s probability, in its favour."""
    import kenlm

    corpus, arpa = prepare(RunFolder(run).config), run.with_suffix(".arpa")

    def lines(split):
        eos = corpus.tokenizer.eos
        words = ("\n" if x == eos else f"{x} " for x in corpus.ids(split).tolist())
        return "".join(words).removesuffix("\n") + "\n"

    command = [lmplz, "-o", "5", "-S", "2G", "--discount_fallback", "--arpa", str(arpa)]
    subprocess.run(command, input=lines("train").encode(), check=True, capture_output=True)
    model = kenlm.Model(str(arpa))
    log10 = sum(map(model.score, lines("valid").splitlines()))
    arpa.unlink()
    return f"{-log10 * math.log2(10) / corpus.sizes['valid'].bytes:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--minutes", default="2,10")
    parser.add_argument("--lmplz")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    first, *_ = minutes = args.minutes.split(",")
    for text in args.texts:
        name, root = text.name.partition(".")[0], f"--data_root={text}"
        fixed = ["--config_file=lstm-sentencepiece", f"--train_minutes={first}"]
        row = {"lstm-sentencepiece": trained(args.folder / f"{name}-fixed", root, *fixed)}
        for each in minutes:
            run = args.folder / f"{name}-auto-{each}"
            row[f"auto, {each} minutes"] = trained(run, root, f"--train_minutes={each}")
        if args.lmplz:
            row["5-gram"] = five_gram(args.folder / f"{name}-auto-{first}", args.lmplz)
        print(name, json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
