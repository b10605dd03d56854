"""Our scores inside real decoders, beside toy acoustic models whose output is written here."""

import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sentencepiece

import lm
from lm.data.text.tokenizer import Tokenizer
from lm.export import recogniser
from tests.bigrams import corpus_of, model_of, sentences
from tests.support import execute

# The frames' logits are a constant of the encoder, and the joiner passes them on.
TOY = {
    "offline": """(float[1, T, 80] x, int64[1] n) => (float[1, F, V] y, int64[1] m) {
        y = Identity(logits)
        m = Shape<start = 1, end = 2>(logits) }""",
    "online": """(float[1, T, 80] x, float[1, 1, 1] h, float[1, 1, 1] c)
        => (float[1, F, V] y, float[1, 1, 1] h2, float[1, 1, 1] c2) {
        y = Identity(logits)
        h2 = Identity(h)
        c2 = Identity(c) }""",
    "decoder": "(int64[N, 2] y) => (float[N, 2] z) { z = Cast<to = 1>(y) }",
    "joiner": "(float[N, V] e, float[N, 2] d) => (float[N, V] z) { z = Identity(e) }",
}
IN_SHERPA = """
import json, sys
import numpy as np, sherpa_onnx
folder, *scales = sys.argv[1:]

def made(kind, name, scale):
    parts = {part: f"{folder}/{part}.onnx" for part in ("decoder", "joiner")}
    decoder = kind.from_transducer(
        encoder=f"{folder}/{name}.onnx", tokens=f"{folder}/tokens.txt", **parts, lm_scale=scale,
        lm=f"{folder}/export/sherpa-{name}.onnx", decoding_method="modified_beam_search", num_threads=1,
    )
    stream = decoder.create_stream()
    stream.accept_waveform(16000, np.zeros(8000, np.float32))
    decoder.decode_stream(stream)
    return decoder, stream

chosen = [made(sherpa_onnx.OfflineRecognizer, "offline", float(x))[1].result.text.strip() for x in scales]
decoder, stream = made(sherpa_onnx.OnlineRecognizer, "online", 0.25)
print(json.dumps([chosen, decoder.get_result(stream), decoder.lm_probs(stream)]))
"""


def write_toy(folder, logits):
    onnx = pytest.importorskip("onnx")
    sizes = ["num_encoder_layers", "rnn_hidden_size", "d_model"]
    facts = {"vocab_size": logits.shape[1], "context_size": 2, "T": 9, "decode_chunk_len": 9}
    facts |= dict.fromkeys(sizes, 1) | {"model_type": "lstm"}
    for name, text in TOY.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> toy {text}')
        if "logits" in text:
            model.graph.initializer.append(onnx.numpy_helper.from_array(logits[None], "logits"))
        onnx.helper.set_model_props(model, {key: str(value) for key, value in facts.items()})
        onnx.save(model, folder / f"{name}.onnx")


def test_sherpa_onnx_decodes_with_our_scores(tiny, text_folder, command, tmp_path):
    pytest.importorskip("sherpa_onnx")
    symbols = {
        "user_defined_symbols": ["<blk>", "<sos/eos>"],
        "unk_id": 2,
        "bos_id": -1,
        "eos_id": -1,
    }
    sentencepiece.SentencePieceTrainer.train(
        input=text_folder / "train.txt",
        model_prefix=tmp_path / "bpe",
        vocab_size=80,
        model_type="bpe",
        split_by_number=False,
        minloglevel=2,
        **symbols,
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "bpe.model"))
    tokens = [*map(theirs.id_to_piece, range(80)), "#0"]
    (tmp_path / "tokens.txt").write_text("".join(f"{x} {i}\n" for i, x in enumerate(tokens)))
    run = f"--logdir={tmp_path / 'run'}"
    pieces = ["--tokenizer.kind=sentencepiece", f"--tokenizer.model={tmp_path / 'bpe.model'}"]
    command(tiny, run, *pieces, "--data.sentences", "--model.layers=24,16", "--max_steps=150")
    export = [run, "--mode=export", "--export.formats=sherpa_offline,sherpa_online"]
    assert "needs --export.tokens" in command(*export, code=2).err
    command(
        *export,
        f"--export.tokens={tmp_path / 'tokens.txt'}",
        f"--export.folder={tmp_path / 'export'}",
    )

    heard, meant = lm.load(tmp_path / "run").score(["w1 w0 w2", "w1 w0 w3"])
    logits = np.full((4, 80), -50, np.float32)
    logits[[0, 1, 2], theirs.encode(heard.text)], logits[3, 0] = 0, 0
    logits[2, theirs.encode(meant.text)[2]] = -3
    write_toy(tmp_path, logits)
    # Offline, sherpa-onnx shows no score. But its choice must turn where our scores say.
    turn = 3 / (meant.log_prob - heard.log_prob)
    assert turn > 0.25
    out, _ = execute(sys.executable, "-c", IN_SHERPA, tmp_path, 0.999 * turn, 1.001 * turn)
    offline, online, scores = json.loads(out)
    assert (offline, online) == ([heard.text, meant.text], heard.text)
    assert scores == pytest.approx([each.log_prob for each in heard.tokens[:-1]], abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "content", "outcome"),
    [
        ("char", "\ufeff<blk> 0\r\n\u2581 1\r\na\t2\r\nz 3\r\n\r\n", ([0, 3, 2, 1], 0)),
        ("char", "a 2\n  1\n<blk> 0\n<sos/eos> 3\n<unk> 4", ([0, 3, 2, 0, 1], 3)),
        ("char", "<blk> 0\na 1\n\u2581ab 2\n", "lacks, such as ' ab'"),
        ("sentencepiece", "<blk> 0\nz 1\n", "lacks, such as 'z'"),
        ("char", "<blk> 0\nA 1\n", "lacks 67% of this model's"),
        ("char", "<blk> 0\na 2\n", "every id"),
        ("char", "<blk>\n", "line 1"),
    ],
)
def test_a_recognisers_tokens(kind, content, outcome, tmp_path):
    (tmp_path / "tokens").write_bytes(content.encode())
    given = (
        tmp_path / "tokens",
        Tokenizer(kind, ["<eos>", "<unk>", "a", " "]),
        np.array([1, 0, 1, 1]),
    )
    if isinstance(outcome, str):
        with pytest.raises(lm.UserError, match=outcome):
            recogniser.matched(*given)
    else:
        ours, start = recogniser.matched(*given)
        assert (ours.tolist(), start) == outcome


def decoded(model, frames, **weights):
    """Each frame is one letter, or a choice of letters that sound nearly alike."""
    pyctcdecode = pytest.importorskip("pyctcdecode")
    labels = ["", *sorted({" ", *"".join(frames)})]
    logits = np.full((2 * len(frames), len(labels)), -30.0)
    logits[1::2, 0] = 0
    for time, letters in enumerate(frames):
        logits[2 * time, list(map(labels.index, letters))] = -0.1 * np.arange(len(letters))
    decoder = pyctcdecode.BeamSearchDecoderCTC(
        pyctcdecode.Alphabet.build_alphabet(labels), model.for_pyctcdecode(**weights)
    )
    beams = decoder.decode_beams(logits, beam_prune_logp=-1e3, prune_history=True)
    records = ({"id": i, "text": beam[0], "acoustic_score": 0} for i, beam in enumerate(beams))
    expected = [each["total_score"] for each in model.rescore(records, **weights).best]
    assert [total - acoustic for *_, acoustic, total in beams] == pytest.approx(expected, abs=1e-3)
    return [beam[0] for beam in beams]


WEIGHTS = {"lm_weight": 0.7, "length_bonus": 1.0, "unknown_penalty": 2.0, "frequency_discount": 0.1}


@pytest.mark.parametrize(("folder", "end"), [(".", ""), ("export", " ")])
def test_pyctcdecode_decodes_with_our_scores(folder, end, spoken_run):
    texts = decoded(lm.load(spoken_run / folder), [*"w1 w0 ", "vw", "23", *end], **WEIGHTS)
    assert texts[0] == "w1 w0 w3" and len(texts) == 4


@pytest.mark.parametrize("kind", ["word", "char", "sentencepiece"])
def test_pyctcdecode_where_a_word_changes_those_before_it(kind, tmp_path):
    model = model_of(
        corpus_of(sentences(), tmp_path, kind=kind, replacements=[("and the", "thus")])
    )
    assert decoded(model, [*"said and th", "ae", *" went"], **WEIGHTS)[0] == "said and the went"
    scorer = model.for_pyctcdecode(unknown_penalty=3)
    assert [scorer.score_partial_token(x) for x in ("Que", "Qux", "zz")] == [0, -3, -3]


def pyctcdecoder(model):
    pyctcdecode = pytest.importorskip("pyctcdecode")
    alphabet, scorer = pyctcdecode.Alphabet.build_alphabet(["", *" w013"]), model.for_pyctcdecode()
    return pyctcdecode.BeamSearchDecoderCTC(alphabet, scorer), scorer


def test_pyctcdecode_can_reset_the_weights_and_is_told_why_it_cannot_save(spoken_run, tmp_path):
    decoder, scorer = pyctcdecoder(lm.load(spoken_run / "export"))
    decoder.reset_params(alpha=0.5, beta=0.25, unk_score_offset=-2.0)
    assert (scorer.lm_weight, scorer.length_bonus) == (0.5, 0.25)
    assert scorer.unknown_penalty == pytest.approx(np.log(10))
    with pytest.raises(lm.UserError, match="Keep the export"):
        decoder.save_to_dir(str(tmp_path))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("folder", [".", "export"])
def test_pyctcdecodes_pool_works_with_an_export_and_never_hangs(folder, spoken_run):
    decoder, _ = pyctcdecoder(lm.load(spoken_run / folder))
    batch = [12 * np.eye(6)[labels] for labels in ([2, 3, 1, 2, 5], [2, 4])]
    assert decoder.decode(batch[1]) == "w1"
    with multiprocessing.get_context("fork").Pool(2) as pool, ThreadPoolExecutor(1) as thread:
        job = thread.submit(decoder.decode_batch, pool, batch)
        if folder == "export":
            assert job.result(60) == ["w0 w3", "w1"]
        else:
            assert "load the run's export" in str(job.exception(60))


@pytest.mark.parametrize(
    ("learnt_from", "reason"),
    [("".join(map(chr, range(0x100, 0x140))), "byte-level"), ("the bus is late", "bilingual")],
)
def test_a_recognisers_model_that_cannot_cut_the_text_is_refused(learnt_from, reason, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([learnt_from] * 9),
        model_prefix=tmp_path / "bpe",
        hard_vocab_limit=False,
        minloglevel=2,
    )
    with pytest.raises(lm.UserError, match=f"{reason}.*cannot be served"):
        corpus_of("今天 the bus 又晚了\n" * 99, tmp_path, model=str(tmp_path / "bpe.model"))
