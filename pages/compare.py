"""Runs beside each other."""

from reasonscope.errors import UserError
from reasonscope.ui import controls, shell, widgets
from reasonscope.ui.replies import open_replies
from reasonscope.ui.runs import EXAMPLE, offered_runs, open_run
from reasonscope.views import comparison

MOST_RUNS = 6  # as many as have colours

shell.head("Compare", "Whether a result holds across models, layers and seeds.")
shell.refresh_on_publish()
offered = offered_runs()
own = [name for name in offered if name != EXAMPLE]
usual = (own if len(own) > 1 else list(offered))[:MOST_RUNS]
names = controls.several("runs", "Runs to compare", offered, usual, max_selections=MOST_RUNS)
runs = {}
for name in names:
    try:
        if isinstance(opened := open_run(offered[name]), UserError):
            raise UserError(str(opened))
        if opened:
            comparison.exhibits({name: opened})  # so that a damaged run is left out here
            runs[name] = opened
        warning = comparison.unfinished(name, opened) if opened else f"{name} has no results yet."
        if warning:
            widgets.notice(warning, "warning")
    except UserError as error:
        widgets.notice(str(error), "warning")
if len(runs) < 2:
    widgets.notice(
        "A comparison needs two runs with results. Change the model, layer or seed in a study, run "
        "it into another folder, and open both with: reasonscope dashboard FOLDER FOLDER"
    )
if runs:
    for exhibit in comparison.exhibits(runs):
        widgets.show(exhibit, open_replies if "Strength" in exhibit.table else None)
