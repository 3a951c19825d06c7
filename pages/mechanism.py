"""Where the choice between child and parent can be read inside the model, and where it is used."""

from reasonscope.ui import shell, widgets
from reasonscope.ui.feature_widgets import feature_table
from reasonscope.views import charts
from reasonscope.views.bias import mechanism
from reasonscope.views.bias.behaviour import bracketed
from reasonscope.views.feature_tables import sae_sentence

DONORS = {"both": "Both ways", "child": "Child into parent", "parent": "Parent into child"}

run = shell.start(
    "Mechanism", "Where can the choice of child or parent be read, and where is it used?"
)
shell.require(run, "bias_probes", "mechanism")
for message in mechanism.notes(run):
    widgets.notice(message, "warning")
model = run.run["model"]
probes, patching = mechanism.probes(run), mechanism.patching(run)

if len(both := mechanism.readable_and_used(probes, patching)):
    widgets.figure(
        charts.curve(
            both, "Layer", "Share", "Low", "High", colour="Measure", y_format=".0%", y_domain=(0, 1)
        ),
        both,
        title=mechanism.headline(probes, patching),
        how="Both look at the position whose next token names the kind. If the probe is high and "
        "patching flips nothing, the answer can be predicted from that position but is not yet "
        "decided there. Chance is 50% for the probe and 0% for flips.",
        name="readable-and-used",
        note=f"{model}; 95% bands, for flips given {mechanism.BANDED} pairs or more.",
    )

curves = mechanism.beside_shuffled(probes)
widgets.figure(
    charts.curve(
        curves,
        "Layer",
        "Balanced accuracy",
        "Low",
        "High",
        colour="Probe",
        dash="Labels",
        y_format=".0%",
        y_domain=(0, 1),
    ),
    curves,
    title=mechanism.probes_title(probes),
    how="Linear probes, tested on worlds that they were not fitted to. Dashed lines are the same "
    "probes with shuffled labels.",
    name="probes",
    note=f"{model}; 95% bands. The title allows for having tried every layer.",
)
best = mechanism.best_layers(probes)
widgets.table(
    bracketed(best, ("Balanced accuracy", "Low", "High"), ".0%"),
    title=mechanism.best_title(best),
    how="Plain accuracy means little until it passes the majority rate. Picking the best layer "
    "flatters every figure here.",
    name="probe-baselines",
    note=f"Published by {mechanism.PUBLISHED}",
    formats=dict.fromkeys(best.select_dtypes(float), ".0%"),
)

if len(patching):
    donor = shell.choose("donor", "Patch", DONORS, describe=DONORS.__getitem__, buttons=True)
    table = patching if donor == "both" else mechanism.patching(run, donor)
    measure = "Logit difference recovered"
    widgets.figure(
        charts.curve(
            table, "Layer", measure, "Low", "High", colour="Site", baseline=0, y_format=".0%"
        ),
        table,
        title=mechanism.patching_title(table),
        how="One layer's residual stream or attention output is copied from a puzzle with the same "
        "kinds and the opposite answer. At 100% the recipient leans as the donor did.",
        name="patching",
        note=f"{model}; 95% bands. {mechanism.control(table)}",
    )

if len(lens := mechanism.lens(run)):
    measure = "Parent minus child, in logits"
    widgets.figure(
        charts.curve(
            lens, "Layer", measure, "Low", "High", colour="Puzzles", baseline=0, y_format=".0f"
        ),
        lens,
        title=mechanism.lens_title(lens),
        how="What the model would say if it stopped at each layer. Above 0, the parent leads.",
        name="logit-lens",
        note=f"{model}, {lens.groupby('Puzzles')['Count'].max().sum()} puzzles; 95% bands.",
    )

if shell.require(run, "bias_features", "bias-features", stop=False):
    for sae in mechanism.saes(run):
        table = mechanism.features(run, sae["name"])
        feature_table(
            run,
            sae["name"],
            table,
            title=mechanism.features_title(table, sae["layer"]),
            how="A positive d favours the parent. The largest of so many can be large by chance, "
            "so go by the adjusted p. A feature fires most on the token in brackets. "
            f"{sae_sentence(run, sae)} "
            f"It explains {sae['explained_variance']:.0%} of the variance on these puzzles, with "
            f"{sae['active']:.0f} active features a token.",
            name=f"features-{sae['layer']}",
            formats={"Cohen's d": "+.2f"},
        )
