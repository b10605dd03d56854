"""--mode=rescore: each utterance's best hypothesis, a line each; with references, the error rates."""

from collections.abc import Collection
from pathlib import Path

from lm import resolve
from lm.cli.arguments import Flags
from lm.config import Config, effects
from lm.console import say, warn
from lm.errors import UserError
from lm.inference.scoring import LineScorer
from lm.json_lines import to_json
from lm.rescoring import choice, error_rates, lists, stored
from lm.runs.folder import RunFolder
from lm.storage import explain


def rescore(flags: Flags, config: Config, run: RunFolder, changed: Collection[str]) -> None:
    if not flags.input:
        raise UserError("--mode=rescore needs --input: the folder or file of n-best lists.")
    if flags.tune and not flags.references:
        raise UserError(
            "--tune needs --references: a file with a line `ID words` for each utterance."
        )
    hypotheses = lists.read_lists(Path(flags.input).expanduser(), config.encoding)
    errors = None
    if flags.references:
        references = lists.by_id(Path(flags.references).expanduser(), config.encoding)
        errors = error_rates.errors_of(hypotheses, references)

    saved = run.read_model(config.restore_best_checkpoint)
    scorer = LineScorer(run.corpus.tokenizer, resolve.engine(config, run, saved.weights))
    features = choice.features_of(hypotheses, scorer)
    set_by_user = {*changed, *effects.not_default(config)}
    given = {
        x: getattr(config.score, x) for x in choice.Weights._fields if f"score.{x}" in set_by_user
    }
    kept = None if flags.tune else stored.load(run.path, saved.progress["step"])
    weights = (kept or choice.MILD)._replace(**given)
    if flags.tune and errors:
        weights = choice.tuned(features, errors.counts, weights, fixed=given)
        try:
            stored.save(run.path, weights, saved.progress["step"])
        except OSError as error:
            warn(f"The tuned weights could not be kept: {explain(error)}")
    elif not kept and "lm_weight" not in given:
        say(
            "The weights are not tuned, so mild ones are used. Tune them with --references and --tune."
        )
    say(", ".join(f"score.{name}={value:g}" for name, value in weights._asdict().items()))

    chosen = features.choices(weights)
    for (key, group), index in zip(hypotheses.items(), chosen, strict=True):
        print(f"{key} {group[index].text}".rstrip())
    if errors:
        rates = error_rates.summary(errors, features.choices(choice.RECOGNISER_ALONE), chosen)
        print(to_json(rates | {"weights": weights._asdict()}), flush=True)
