"""Fits the weights: a ridge regression of log length that shrinks towards the cues' priors."""

import json
import math
from collections import Counter

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from benchmarks.lengths.prompts import Prompt
from headway.scheduler.length_cues import CUES
from headway.scheduler.length_features import read_features
from headway.scheduler.lengths import WEIGHTS_FILE, Weights

PRIORS = {name: cue.prior for name, cue in CUES.items()} | {
    "size": 0.1,
    "smallness": 0.3,
    "width": 0.0,
    "question": 0.0,
    "rework_size": 0.4,
    "only_courtesy": -0.7,
    "follow_up": 0.0,
    "earlier_size": 0.2,
    "follow_up_remark": 0.0,
}
# A model's answers to everyday prompts count most. `cross_validated` hardly moves with these.
SOURCES = {"gpt35": 1.0, "human": 0.3, "oasst1": 0.15, "arena v0.1": 0.3, "arena v2.0": 0.1}
AMOUNT_PENALTY = 20.0
STEM_PENALTY = 3.0
MIN_CONVERSATIONS = 4  # for a stem to get a weight
FOLDS = 5


def fit(prompts: list[Prompt]) -> Weights:
    read = [(p, read_features(p.last_message, p.prompt_bytes, p.turns)) for p in prompts]
    read = [(prompt, features) for prompt, features in read if not features.asked_tokens]
    uses = Counter(stem for _, stem in {(p.messages[0], s) for p, f in read for s in f.stems})
    stems = sorted(stem for stem, count in uses.items() if count >= MIN_CONVERSATIONS)
    stems.remove("^")
    # Each source has a level of its own. Scaling a column by 1/sqrt(penalty) sets its penalty.
    penalties = {("source", name): 1e-3 for name in SOURCES}
    penalties |= {("amount", name): AMOUNT_PENALTY for name in PRIORS}
    penalties |= {("stem", stem): STEM_PENALTY for stem in stems}
    places = {key: place for place, key in enumerate(penalties)}
    scales = np.array(list(penalties.values())) ** -0.5

    matrix, targets = sparse.lil_array((len(read), len(places))), []
    for row, (prompt, (amounts, its_stems, _)) in enumerate(read):
        weight = math.sqrt(SOURCES[prompt.source])
        cells = {("source", prompt.source): 1.0}
        cells |= {("amount", name): amount for name, amount in amounts.items()}
        cells |= {("stem", stem): len(its_stems) ** -0.5 for stem in its_stems}
        for key in cells.keys() & places.keys():
            matrix[row, places[key]] = weight * cells[key] * scales[places[key]]
        prior = sum(PRIORS[name] * amount for name, amount in amounts.items())
        targets.append(weight * (math.log(max(prompt.output_tokens, 8)) - prior))
    solution = lsqr(matrix.tocsr(), np.array(targets), damp=1.0, atol=1e-12, btol=1e-12)[0]
    found = dict(zip(places, (solution * scales).tolist(), strict=True))
    return Weights(
        round(found["source", "gpt35"], 3),
        {name: round(prior + found["amount", name], 3) for name, prior in PRIORS.items()},
        {stem: round(found["stem", stem], 2) for stem in stems if abs(found["stem", stem]) > 0.03},
    )


def cross_validated(prompts: list[Prompt]) -> list[tuple[Prompt, float]]:
    """The guess for each prompt, by weights fitted without its conversation."""
    guesses = []
    for fold in range(FOLDS):
        weights = fit([prompt for prompt in prompts if prompt.lot(FOLDS) != fold])
        guesses += [
            (p, weights.log_tokens(read_features(p.last_message, p.prompt_bytes, p.turns)))
            for p in prompts
            if p.lot(FOLDS) == fold
        ]
    return guesses


def write(weights: Weights) -> None:
    stored = {
        "made_by": "python -m benchmarks.lengths DATA --fit",
        "fitted_on": "OpenAssistant OASST1 (Apache-2.0), QLoRA (MIT), Arena-Hard (Apache-2.0)",
        **weights._asdict(),
    }
    WEIGHTS_FILE.write_text(json.dumps(stored, ensure_ascii=False) + "\n", "utf-8")
