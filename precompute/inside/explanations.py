"""What SAE features mean: Neuronpedia's explanations, and each feature's nearest relatives."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from reasonscope.backend.sae import SaeInfo
from reasonscope.clients.neuronpedia import MISMATCH, Listing, Neuronpedia
from reasonscope.precompute.inside import saes
from reasonscope.precompute.runtime.stage import Output, Part, Worker
from reasonscope.store import Tables
from reasonscope.study import Study


def explain(sae: SaeInfo, features: Iterable[int]) -> Output:
    """Rows of `feature_explanations` from Neuronpedia, with a note on any that failed.

    Call it in a plan and not in a part, so that the next run asks again for what failed.
    """
    if not (listing := Listing.of(asdict(sae))):
        return {}
    client = Neuronpedia()
    found, problem = client.explain(listing, features)
    if mismatch := client.mismatch(listing):
        return {"notes": [{"kind": MISMATCH, "message": f"{mismatch} It is not used."}]}
    rows = [
        {"sae": sae.name, "feature": id.feature} | feature.model_dump(exclude={"examples"})
        for id, feature in sorted(found.items())
    ]
    message = f"Some features lack explanations. {problem} Running the study again adds them."
    notes = [{"kind": "neuronpedia", "message": message}] if problem else []
    return {"feature_explanations": rows, "notes": notes}


@dataclass(frozen=True)
class Inputs:
    """The features that steering raised, those that are most active, and a text for each."""

    sae: SaeInfo
    boosted: dict[str, list[int]]  # by task
    top: dict[str, list[int]]
    texts: dict[int, str]  # by feature
    text_measure: str


def neighbour_part(study: Study, results: Tables, sae: SaeInfo) -> Part:
    """The part that relates tasks' features, by explanations or else by their contexts."""

    def by_task(rows: str) -> dict[str, list[int]]:
        sql = f"SELECT task, list(DISTINCT feature ORDER BY feature) AS features FROM {rows}"
        return {r["task"]: r["features"] for r in results.rows(f"{sql} GROUP BY 1 ORDER BY 1")}

    measure = "explanation"
    texts = results.rows(
        """SELECT feature, array_to_string(explanations, ' ') AS text FROM feature_explanations
        WHERE len(explanations) > 0 ORDER BY feature"""
    )
    if not texts:
        measure = "contexts"  # The token that fired counts three times, and the others once.
        texts = results.rows(
            """SELECT feature, string_agg(before || token || after || repeat(' ' || token, 2), ' '
                ORDER BY reply_id) AS text FROM feature_contexts GROUP BY 1 ORDER BY 1"""
        )
    inputs = Inputs(
        sae,
        by_task("feature_deltas WHERE after > before"),
        by_task("top_features WHERE setting = 'naive'"),
        {row["feature"]: row["text"] for row in texts},
        measure,
    )
    return Part(neighbours, inputs, study.model, files=sae.files)


def neighbours(inputs: Inputs, worker: Worker) -> Output:
    """For each feature that a task's vectors raised, the nearest top feature of each other task."""
    if len(inputs.top) < 2:
        return {}
    features = sorted({f for of in (*inputs.boosted.values(), *inputs.top.values()) for f in of})
    place = {feature: index for index, feature in enumerate(features)}
    directions = saes.load(inputs.sae, worker).directions(features).cpu().numpy()
    similarities = {
        "decoder": directions @ directions.T,
        inputs.text_measure: text_cosines([inputs.texts.get(f, "") for f in features]),
    }
    rows = []
    for measure, similarity in similarities.items():
        for task, boosted in inputs.boosted.items():
            for other, top in inputs.top.items():
                near = similarity[np.ix_([place[f] for f in boosted], [place[f] for f in top])]
                rows += [
                    {"task": task, "feature": feature, "other_task": other, "measure": measure}
                    | {"neighbour": top[row.argmax()], "similarity": min(float(row.max()), 1.0)}
                    for feature, row in zip(boosted, near, strict=True)
                    if other != task and row.max() > 0
                ]
    return {"feature_neighbours": rows}


def text_cosines(texts: list[str]) -> NDArray[np.float64]:
    """The cosines, [text, text], of TF-IDF vectors. Shared rare words count; synonyms do not."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    # Wording that most texts share, such as "terms related to", says nothing about any of them.
    vectoriser = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", max_df=0.5)
    try:
        vectors = vectoriser.fit_transform(texts)
    except ValueError:  # No word is left to compare.
        return np.zeros((len(texts), len(texts)))
    return (vectors @ vectors.T).toarray()
