"""What the vectors are: their cosines, their probes and their layer."""

import shlex

import streamlit as st

from reasonscope.ui import shell, widgets
from reasonscope.views import charts, vector_tables

run = shell.start("Vectors", "How the vectors relate to each other, and what their probes learnt.")
shell.require(run, "vectors")

maps = {refined: vector_tables.cosines(run, refined) for refined in (False, True)}
maps = {refined: data for refined, data in maps.items() if len(data)}
grid = st.grid(max(1, len(maps)))
for refined, data in maps.items():
    chance = data["Chance"].max()
    with grid:
        widgets.figure(
            charts.heatmap(data, "Other vector", "Vector", "Cosine", limit=1, chance=chance),
            data,
            title=vector_tables.cosines_title(data, refined),
            how=f"Blue pairs point the same way and orange ones apart. Cells within ±{chance:.2f} "
            "are left clear: 95% of pairs of random directions lie in that band.",
            name="cosines-refined" if refined else "cosines",
            note=f"{run.run['model']}, {run.run['d_model']} dimensions.",
        )

if shell.require(run, "probes", "vectors", stop=False):
    probes = vector_tables.probes(run)
    widgets.table(
        probes,
        title=vector_tables.probes_title(probes),
        how="Every success in a pair had the strong prompt, so a probe can score well by learning "
        "only the prompt; a high cosine with the strong-minus-weak direction suggests that it did. "
        "The AUC asks whether it tells right from wrong replies under one prompt; 0.5 is chance.",
        name="probes",
        formats=vector_tables.PROBE_FORMATS,
    )

if shell.has_rows(run, "layer_choice"):
    layers = vector_tables.layer_sweep(run)
    widgets.figure(
        charts.curve(layers, "Layer", "Gain on dev", baseline=0, ring="Chosen", y_format="+.2f"),
        layers,
        title=vector_tables.layer_title(layers),
        how="Each layer's vector at its best strength, averaged over tasks; the ring marks the "
        "layer used. Gains picked as the best on dev are too high: only test judges the vector.",
        name="layers",
        note="A task whose text collapsed at every strength counts as −1.",
    )

inventory = vector_tables.inventory(run)
widgets.table(
    inventory,
    title=f"Vectors in this run: {len(inventory)}, without controls and ablations",
    how="Layer L is the output of block L, from 0. To use a vector elsewhere, run: "
    f"reasonscope export {shlex.quote(str(run.path))} VECTOR --out FILE",
    name="vectors",
    note="To sweep layers, list several in the study, as in: layer = [8, 13, 18]"
    * (not shell.has_rows(run, "layer_choice")),
    formats={"Median residual norm": ".1f"},
)
