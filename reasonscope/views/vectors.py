"""What the vectors are: the exhibits of the Vectors page."""

import shlex
from functools import partial

from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.scores import in_sentence, score_name
from reasonscope.views.wording import extent, joined

_LETTER = "Cosine with the letter direction"
_AUC = "Right against wrong (AUC)"
_MADE = {
    "naive": "Fitted to the task's pairs",
    "complementary": "Jointly refined",
    "contrast": "From contrasting texts",
    "trained": "Trained by gradient",
    "imported": "Read from a file",
}
_APPLIED = {"add": "Added", "ablate": "Projected out", "clamp": "Projection clamped"}
_STEERS = {
    "generated": "Generated tokens",
    "last_prompt_token": "From the last prompt token",
    "prompt": "Prompt and reply",
}


def cosines(run: Results, refined: bool) -> Exhibit | None:
    """Returns the cosines among the refined vectors, or among the others, if there are any.

    A refined vector goes by its parent's name. A vector's cosine with itself is left out.
    """
    table = run.frame(
        """WITH shown AS (
            SELECT name, position, coalesce(parent, name) AS label
            FROM judged_vectors LEFT JOIN tasks USING (task)
            WHERE (parent IS NOT NULL) = ? AND name IN (SELECT a FROM cosines WHERE a <> b)
        )
        SELECT DISTINCT x.label AS "Vector", y.label AS "Other vector",
            if(a = b, NULL, cosine) AS "Cosine", chance AS "Chance", x.position, y.position AS other
        FROM cosines JOIN shown x ON x.name = a JOIN shown y ON y.name = b
        ORDER BY x.position, x.label, y.position, y.label""",
        [refined],
    ).drop(columns=["position", "other"])
    if table["Cosine"].isna().all():
        return None
    pairs, chance = table[table["Vector"] < table["Other vector"]], table["Chance"].max()
    sql = """SELECT name FROM judged_vectors
    WHERE (parent IS NOT NULL) = ? AND coalesce(parent, name) NOT IN ? ORDER BY name"""
    absent = run.column(sql, [refined, table["Vector"].tolist()])
    why = f" Left out: {joined(absent)}. Only vectors extracted at one shared layer are compared."
    found = "no two vectors are closer than random directions"
    if len(beyond := pairs[pairs["Cosine"].abs() > pairs["Chance"]]):
        top = beyond.loc[beyond["Cosine"].abs().idxmax()]
        found = (
            f"{len(beyond)} of {len(pairs)} cosines are beyond chance; the largest is "
            f"{top['Vector']} with {top['Other vector']}, {cell(top['Cosine'], '.2f')}"
        )
    return Exhibit(
        "cosines-refined" if refined else "cosines",
        f"{'After refinement' if refined else 'As extracted'}, {found}",
        f"Blue pairs point the same way and orange ones apart. Cells within ±{chance:.2f} are left "
        "clear: 95% of pairs of random directions lie in that band.",
        table,
        partial(charts.heatmap, table, "Other vector", "Vector", "Cosine", limit=1, chance=chance),
        f"{run.run['model']}, {run.run['d_model']} dimensions." + why * bool(absent),
    )


def probes(run: Results) -> Exhibit:
    """Returns how well each task's probe fits, and whether it may have learnt only the prompt."""
    table = run.frame(
        f"""SELECT vector AS "Vector", items AS "Train items", pairs AS "Pairs",
            train_accuracy AS "Accuracy on its pairs", held_out_accuracy AS "Held-out accuracy",
            prompt_cosine AS "Cosine with the prompt direction", correctness_auc AS "{_AUC}"
        FROM probes JOIN tasks USING (task) ORDER BY position"""
    )
    title = f"Held-out accuracy is {extent(table['Held-out accuracy'], '.0%')}"
    if table["Held-out accuracy"].isna().all():
        title = "There were too few pairs to hold any out"
    elif table[_AUC].notna().any():
        auc = extent(table[_AUC], ".2f")
        title += f"; under one prompt, the AUC for right against wrong is {auc}"
    return Exhibit(
        "probes",
        title,
        "Every success in a pair had the strong prompt, so a probe can score well by learning "
        "only the prompt; a high cosine with the strong-minus-weak direction suggests that it did. "
        "The AUC asks whether it tells right from wrong replies under one prompt; 0.5 is chance.",
        table,
        formats={c: ".0%" if "accuracy" in c.lower() else ".2f" for c in table.columns[3:]},
    )


def contrasts(run: Results) -> Exhibit | None:
    """Returns what each contrast's vectors were made from and how far to trust them, if any."""
    table = run.frame(
        f"""SELECT vector AS "Vector", replace(c.method, '_', ' ') AS "Method", layer AS "Layer",
            replace(pool, '_', ' ') AS "Tokens read", positives AS "Positive examples",
            negatives AS "Negative examples", stability AS "Stability",
            letter_cosine AS "{_LETTER}", unbalanced_letter_cosine AS "The same, unbalanced",
            details AS "Chose"
        FROM contrast_checks c SEMI JOIN (SELECT name AS vector, layer FROM vectors)
            USING (vector, layer) ORDER BY vector"""
    ).dropna(axis="columns", how="all")
    if table.empty:
        return None
    title = "There were too few examples to tell how stable the contrasts' vectors are"
    how = (
        "Stability is the cosine between the vectors from two random halves of the examples: near "
        "1, other examples would give the same vector, and near 0, it is noise."
    )
    if "Stability" in table:
        title = f"The contrasts' vectors have a stability of {extent(table['Stability'], '.2f')}"
    if _LETTER in table:
        title += f"; the cosine with the letter direction is {extent(table[_LETTER], '.2f')}"
        how += " A vector whose cosine with the letter direction is near 1 only picks a letter."
    formats = dict.fromkeys(table.select_dtypes(float), ".2f")
    return Exhibit("contrasts", title, how, table, formats=formats)


def inventory(run: Results) -> Exhibit:
    """Returns the judged vectors: how each was made, and where it acts."""
    table = run.frame(
        """SELECT name AS "Vector", kind AS "Made", replace(method, '_', ' ') AS "Method",
            string_agg(layer, ', ' ORDER BY layer) AS "Layers", mode AS "Applied",
            steer_from AS "Steers", median(residual_norm) AS "Median residual norm"
        FROM vectors SEMI JOIN judged_vectors USING (name) GROUP BY ALL ORDER BY name"""
    )
    swept = run.value("SELECT count(*) FROM layer_choice") or mapped(run)
    swept = swept or run.rows(
        "SELECT 1 FROM training GROUP BY vector HAVING min(layer) < max(layer)"
    )
    return Exhibit(
        "vectors",
        f"Vectors in this run: {len(table)}, without controls and ablations",
        "Layer L is the output of block L, from 0. To use a vector elsewhere, run: "
        f"reasonscope export {shlex.quote(str(run.path))} VECTOR --out FILE",
        table.replace({"Made": _MADE, "Applied": _APPLIED, "Steers": _STEERS}),
        note="To sweep layers, list several in the study, as in: layer = [8, 13, 18]" * (not swept),
        formats={"Median residual norm": ".1f"},
    )


def layers(run: Results) -> Exhibit | None:
    """Returns each layer's gain on dev, if the study chose among layers."""
    table = run.frame(
        """SELECT layer AS "Layer", gain AS "Gain on dev", tasks AS "Tasks", chosen AS "Chosen"
        FROM layer_choice ORDER BY layer"""
    )
    if table.empty:
        return None
    best, axes = table.loc[table["Chosen"].idxmax()], ("Layer", "Gain on dev")
    gain = cell(best["Gain on dev"], "+.2f")
    return Exhibit(
        "layers",
        f"Of {len(table)} layers, {best['Layer']} was chosen on dev, with a gain of {gain}",
        "Each layer's vector at its best strength, averaged over tasks; the ring marks the layer "
        "used. Gains picked as the best on dev are too high: only test judges the vector.",
        table,
        partial(charts.curve, table, *axes, baseline=0, ring="Chosen", y_format="+.2f"),
        "A task whose text collapsed at every strength counts as −1.",
    )


def mapped(run: Results) -> dict[str, list[str]]:
    """Returns, by task, the vectors whose layer dev chose."""
    rows = run.rows(
        """SELECT task, list(DISTINCT vector ORDER BY vector) AS vectors
        FROM layer_map JOIN tasks USING (task) GROUP BY task, position ORDER BY position"""
    )
    return {row["task"]: row["vectors"] for row in rows}


def layer_map(run: Results, task: str, vector: str) -> Exhibit | None:
    """Returns what a vector did on dev at each layer and strength, if dev chose its layer."""
    table = run.frame(
        """SELECT layer AS "Layer", strength AS "Strength", change AS "Change",
            change_low AS "Change from", change_high AS "Change to", score AS "Score",
            items AS "Items", chosen AS "Chosen", NOT usable AS "Passed over", criterion
        FROM layer_map WHERE task = ? AND vector = ? ORDER BY layer, strength""",
        [task, vector],
    )
    if table.empty:
        return None
    is_auc = table.pop("criterion")[0] == "discrimination"
    measure = "discrimination (AUC)" if is_auc else in_sentence(score_name(run, task))
    title = f"{vector} on {task}, by layer and strength"
    for row in table[table["Chosen"]].itertuples():
        at = f"layer {row.Layer} at strength {cell(row.Strength, '+g')}"
        title = f"For {vector} on {task}, dev chose {at}"
    drawn = table.assign(Strength=[cell(strength, "+g") for strength in table["Strength"]])
    cells = partial(charts.heatmap, drawn, "Strength", "Layer", "Change", star="Chosen")
    return Exhibit(
        "layer-map",
        title,
        f"The change of {measure} on dev. The star marks the cell that test judges. Dev passes "
        "over a cell with a cross, where the text, the answers or a further score break down.",
        table,
        partial(cells, cross="Passed over", value_format="+.2f" if is_auc else "+.0%"),
        f"{extent(table['Items'], ',')} dev items. The best of many cells is too high by chance. "
        "Dev also weighs each cell's error and takes preferences out, so it may pick another.",
    )
