"""Where the choice between child and parent can be read inside the model, and where it is used."""

from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.features import feature_table
from reasonscope.ui.runs import has_rows
from reasonscope.views.bias import mechanism

DONORS = {"both": "Both ways", "child": "Child into parent", "parent": "Parent into child"}

run = shell.start(
    "Mechanism", "Where can the choice of child or parent be read, and where is it used?"
)
shell.require(run, "bias_probes", "mechanism")
for message in mechanism.notes(run):
    widgets.notice(message, "warning")

widgets.show_all([mechanism.readable_and_used(run), *mechanism.probes(run)])
if has_rows(run, "bias_patches"):
    donor = controls.choose("donor", "Patch", DONORS, describe=DONORS.get, buttons=True)
    widgets.show(mechanism.patches(run, None if donor == "both" else donor))
widgets.show(mechanism.lens(run))
if shell.require(run, "bias_features", "bias-features", stop=False):
    for sae, exhibit in mechanism.features(run):
        feature_table(run, sae, exhibit)
