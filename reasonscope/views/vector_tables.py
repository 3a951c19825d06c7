"""What the vectors are: the tables and sentences of the Vectors page."""

import pandas as pd

from reasonscope.store import Results
from reasonscope.views.formats import cell
from reasonscope.views.score_tables import FEATURED
from reasonscope.views.wording import extent

_AUC = "Right against wrong (AUC)"
PROBE_FORMATS = {
    "Accuracy on its pairs": ".0%",
    "Held-out accuracy": ".0%",
    "Cosine with the prompt direction": ".2f",
    _AUC: ".2f",
}
_MADE = {
    "naive": "Fitted to the task's pairs",
    "complementary": "Jointly refined",
    "contrast": "From contrasting texts",
    "imported": "Read from a file",
}
_STEERS = {
    "generated": "Generated tokens",
    "last_prompt_token": "From the last prompt token",
    "prompt": "Prompt and reply",
}


def cosines(run: Results, refined: bool) -> pd.DataFrame:
    """Every ordered pair among the refined vectors, or among the others. A refined vector goes by
    its task's name, and its cosine with itself is left out."""
    data = run.frame(
        f"""WITH shown AS (
            SELECT DISTINCT name, position, if(kind = 'complementary', task, name) AS label
            FROM vectors LEFT JOIN tasks USING (task)
            WHERE {FEATURED} AND (kind = 'complementary') = ?
                AND name IN (SELECT a FROM cosines WHERE a <> b)
        )
        SELECT DISTINCT x.label AS "Vector", y.label AS "Other vector",
            if(a = b, NULL, cosine) AS "Cosine", chance AS "Chance", x.position, y.position AS other
        FROM cosines JOIN shown x ON x.name = a JOIN shown y ON y.name = b
        ORDER BY x.position, x.label, y.position, y.label""",
        [refined],
    ).drop(columns=["position", "other"])
    return data if data["Cosine"].notna().any() else data.head(0)


def cosines_title(data: pd.DataFrame, refined: bool) -> str:
    pairs = data[data["Vector"] < data["Other vector"]]
    beyond = pairs[pairs["Cosine"].abs() > pairs["Chance"]]
    when = "After refinement" if refined else "As extracted"
    if beyond.empty:
        return f"{when}, no two vectors are closer than random directions"
    top = beyond.loc[beyond["Cosine"].abs().idxmax()]
    return (
        f"{when}, {len(beyond)} of {len(pairs)} cosines are beyond chance; the largest is "
        f"{top['Vector']} with {top['Other vector']}, {cell(top['Cosine'], '.2f')}"
    )


def probes(run: Results) -> pd.DataFrame:
    return run.frame(
        f"""SELECT vector AS "Vector", items AS "Train items", pairs AS "Pairs",
            train_accuracy AS "Accuracy on its pairs", held_out_accuracy AS "Held-out accuracy",
            prompt_cosine AS "Cosine with the prompt direction",
            correctness_auc AS "{_AUC}"
        FROM probes JOIN tasks USING (task) ORDER BY position"""
    )


def probes_title(data: pd.DataFrame) -> str:
    if data["Held-out accuracy"].isna().all():
        return "There were too few pairs to hold any out"
    title = f"Held-out accuracy is {extent(data['Held-out accuracy'], '.0%')}"
    if data[_AUC].isna().all():
        return title
    auc = extent(data[_AUC], ".2f")
    return f"{title}; under one prompt, the AUC for right against wrong is {auc}"


def inventory(run: Results) -> pd.DataFrame:
    data = run.frame(
        f"""SELECT name AS "Vector", kind AS "Made", string_agg(layer, ', ' ORDER BY layer)
                AS "Layers", if(mode = 'ablate', 'Projected out', 'Added') AS "Applied",
            steer_from AS "Steers", residual_norm AS "Median residual norm"
        FROM vectors WHERE {FEATURED} GROUP BY ALL ORDER BY name"""
    )
    return data.replace({"Made": _MADE, "Steers": _STEERS})


def layer_sweep(run: Results) -> pd.DataFrame:
    return run.frame(
        """SELECT layer AS "Layer", gain AS "Gain on dev", tasks AS "Tasks", chosen AS "Chosen"
        FROM layer_choice ORDER BY layer"""
    )


def layer_title(data: pd.DataFrame) -> str:
    best = data.loc[data["Chosen"].idxmax()]
    gain = cell(best["Gain on dev"], "+.2f")
    return f"Of {len(data)} layers, {best['Layer']} was chosen on dev, with a gain of {gain}"
