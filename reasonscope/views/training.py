"""How each trained vector was fitted, and what its controls with shuffled labels did."""

from functools import partial

from reasonscope.store import Results
from reasonscope.views import charts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.formats import cell
from reasonscope.views.wording import counted, extent

_LENGTH = "Share of the residual norm"
_TAUGHT = {
    "answer": "rank each right answer above the wrong ones, with preferences taken out",
    "preference": "prefer the better of two replies",
    "reward": "raise the score of its own sampled replies",
}


def trained(run: Results) -> list[str]:
    """Returns the names of the vectors that this run trained."""
    return run.column("SELECT vector FROM trained_vectors ORDER BY vector")


def curves(run: Results, vector: str) -> Exhibit:
    """Returns a training's result on dev at each check, for each layer that was tried."""
    [about] = run.rows("FROM trained_vectors WHERE vector = ?", [vector])
    score = "Score on dev" if about["objective"] == "reward" else "Dev pairs ranked rightly"
    table = run.frame(
        f"""SELECT coalesce(t.layer::VARCHAR, 'several') AS "Layer", epoch AS "Epoch",
            dev_score AS "{score}", dev_loss AS "Dev loss", train_loss AS "Train loss",
            length AS "{_LENGTH}",
            t.step = v.step AND t.layer IS NOT DISTINCT FROM v.layer AS "Kept"
        FROM training t JOIN trained_vectors v USING (vector) WHERE vector = ?
        ORDER BY t.layer, t.step""",
        [vector],
    )
    kept, first = table[table["Kept"]].iloc[0], table.iloc[0]
    where = "" if about["layer"] is None else f" at layer {about['layer']}"
    drawn = table.assign(Layer="layer " + table["Layer"])
    return Exhibit(
        f"training-{vector}",
        f"Training took {vector}{where} from {first[score]:.0%} to {kept[score]:.0%} on dev",
        f"It was trained on {about['items']:,} examples to {_TAUGHT[about['objective']]}. The ring "
        "marks the check with the lowest dev loss, whose vector was kept.",
        table,
        partial(charts.curve, drawn, "Epoch", score, colour="Layer", ring="Kept", y_format=".0%"),
        f"{about['dev_items']:,} dev examples. The best check is too high by chance: only test "
        "judges the vector.",
        formats={score: ".1%"} | dict.fromkeys(["Epoch", "Dev loss", "Train loss", _LENGTH], ".2f"),
    )


def beside_shuffled(run: Results, task: str, vector: str) -> str:
    """Returns a sentence on the controls of a trained vector's claim, or nothing if it has none."""
    changes = run.frame(
        """SELECT c.change, e.change AS own FROM controls c JOIN verdicts v USING (task, arm)
        JOIN evidence e ON (e.task, e.arm, e.measure) = (v.task, v.arm, v.criterion)
        WHERE c.task = ? AND c.arm = ? AND kind = 'shuffled' AND c.change IS NOT NULL
            AND c.arm IN (SELECT vector FROM trained_vectors)""",
        [task, vector],
    )
    if changes.empty:
        return ""
    theirs, own = extent(changes["change"], "+.2f"), cell(changes["own"][0], "+.2f")
    return (
        f"With {counted(len(changes), 'vector')} trained on shuffled labels, the main measure "
        f"moved by {theirs}, beside its {own}."
    )
