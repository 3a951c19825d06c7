"""Writing, checking and running study files. Torch is imported only after the quick refusals."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reasonscope.api.results import Run
from reasonscope.precompute.runtime.ownership import claim
from reasonscope.registry import load_plugin
from reasonscope.study import Study
from reasonscope.study.files import load_study, write_study

if TYPE_CHECKING:
    from reasonscope.api.model import Model

Source = str | Path  # a TOML file, or a preset's name


def run_folder(study: Source, out: Source | None) -> Path:
    """Where a study is run: `out`, or by default runs/STUDY."""
    return Path(out).expanduser() if out else Path("runs", Path(study).name.removesuffix(".toml"))


def claimed_folder(study: Source, out: Source | None) -> Path:
    """The same folder, once the study is known to be valid and to be allowed to write there."""
    load_study(study)
    claim(run_folder(study, out), str(study))
    return run_folder(study, out)


def init(name: Source, preset: str | None = None) -> Path:
    """Write a commented NAME.toml, or a copy of a preset, and return its path."""
    return write_study(str(name), preset)


def run(
    study: Source,
    out: Source | None = None,
    *,
    model: "Model | None" = None,
    limit: int | None = None,
    only: str | None = None,
    plugins: Iterable[Source] = (),
    ray: str | None = None,
    prune: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Run:
    """Compute or resume a study, and open its results. The options are those of `reasonscope run`.

    A loaded `model` takes the place of the one that the study names.
    """
    loaded = model.loaded() if model else None
    settings = _read(study, plugins, limit=limit, **(loaded.settings if loaded else {}))
    folder = run_folder(study, out)
    claim(folder, str(study), force)

    from reasonscope.precompute.pipeline import run_study
    from reasonscope.precompute.runtime.progress import say

    run_study(
        settings,
        folder,
        only,
        source=str(study),
        ray=ray,
        say=say if progress else None,
        prune=prune,
        force=force,
        loaded=loaded,
    )
    return Run(folder)


def dry_run(
    study: Source, limit: int | None = None, plugins: Iterable[Source] = (), as_json: bool = False
) -> str:
    """Check a study without loading weights. Returns its prompts and an estimate of its cost."""
    settings = _read(study, plugins, limit=limit)

    from reasonscope.precompute.preview import preview

    found = preview(settings)
    return found.model_dump_json() if as_json else "\n".join(found.lines())


def rescore(results: Source, study: Source, out: Source, plugins: Iterable[Source] = ()) -> Run:
    """Score a run's stored replies with a study's scorers, and open the new file `out`.

    `results` is a run's folder or its results file, and is left as it is. No model is needed.
    """
    settings, out = _read(study, plugins), Path(out).expanduser()

    from reasonscope.precompute.stages.rescoring import rescore

    with Run(Path(results).expanduser()) as stored:
        rescore(stored, settings, out)
    return Run(out)


def check(study: Source) -> bool:
    """Steer and patch a study's model with TransformerLens too, and say whether the two agree."""
    settings = load_study(study)

    from reasonscope.precompute.check import check

    return check(settings)


def _read(study: Source, plugins: Iterable[Source], **overrides: Any) -> Study:
    for plugin in plugins:
        load_plugin(plugin)
    return load_study(study, **overrides)
