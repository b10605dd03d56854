"""What `data.mix` buys: a little of WikiText-2 among the novels, at several shares.

python -m benchmarks.mixing NOVELS WIKITEXT_2_FOLDER FOLDER
"""

import json
import math
import sys
from pathlib import Path

from benchmarks.common import OURS, result_of

SHARES, BYTES, STEPS = (0, 0.05, 0.2), 100_000, 1000


def start_of(path, target):
    content = path.read_bytes()[:BYTES]
    target.write_bytes(content[: content.rindex(b"\n") + 1])
    return target


def main(novels, wikitext, folder):
    (folder := Path(folder)).mkdir(exist_ok=True)
    small = start_of(Path(wikitext, "wiki.train.tokens"), folder / "wikitext.txt")
    other_articles = start_of(Path(wikitext, "wiki.valid.tokens"), folder / "other-articles.txt")
    print("| Share | Bits a byte: other articles | The novels |\n|---|---|---|")
    for share in SHARES:
        run, mix = folder / str(share), {novels: 1 - share} | ({str(small): share} if share else {})
        flags = [f"--data.mix={json.dumps(mix)}", f"--max_steps={STEPS}", f"--logdir={run}"]
        flags += ["--data.hold_out=end", "--data.max_overlap=1"]
        result_of(*OURS, "--config_file=lstm-sentencepiece", *flags, "--continue_learning=auto")
        use = [*OURS, f"--logdir={run}", "--mode=eval"]
        articles = result_of(*use, f"--input={other_articles}")["bits_per_byte"]
        # Pieces differ with the mix, so a loss for each is put in bits for each byte.
        size = json.loads((run / "corpus/corpus.json").read_text())["sources"][0][2]["valid"]
        loss = result_of(*use, "--data.max_valid_tokens=50000")["sources"][novels]
        own = loss * size["tokens"] / size["bytes"] / math.log(2)
        print(f"| {share:.0%} | {articles:.3f} | {own:.3f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
