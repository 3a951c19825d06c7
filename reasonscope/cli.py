"""The command line. It reads arguments, calls the Python API and prints the result."""

import atexit
import gc
import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import reasonscope as rs
from reasonscope.garbage import rare_collections

app = typer.Typer(
    help="Does a steering vector make a model reason better, or only shift a bias?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

StudyName = Annotated[str, Argument(metavar="STUDY", help="A TOML file or a preset's name.")]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="A run's folder or its results file.")]
Out = Annotated[Path | None, Option(help="The run's folder. By default, runs/STUDY.")]
Host = Annotated[str, Option(help="Off loopback, set REASONSCOPE_TOKEN.")]
Port = Annotated[int, Option(min=1, max=65535, help="The port to listen on.")]
Plugins = Annotated[
    list[Path] | None, Option(help="A Python file that registers methods or scorers.")
]
Force = Annotated[bool, Option("--force", help="Replace a file that this command did not write.")]


@app.command()
def run(
    study: StudyName,
    out: Out = None,
    limit: Annotated[int | None, Option(min=1, help="At most this many items in a split.")] = None,
    only: Annotated[str | None, Option(help="Only this stage, and those that it needs.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the study, show prompts and estimate the cost.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="With --dry-run, print it as JSON.")] = False,
    plugin: Plugins = None,
    ray: Annotated[str | None, Option(help="A Ray address, local, or local:WORKERS.")] = None,
    prune: Annotated[
        bool, Option("--prune", help="At the end, delete work kept from other settings.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Take over a folder with other results, and keep a copy.")
    ] = False,
    watched: Annotated[bool, Option(hidden=True)] = False,  # from the dashboard
) -> None:
    """Compute or resume a study."""
    if dry_run:
        return print(rs.dry_run(study, limit, plugin or (), as_json))
    if as_json:
        raise rs.UserError("--json goes with --dry-run. For a run's findings, use report --json.")
    from reasonscope.processes import watching
    from reasonscope.processes.start import interrupt_once

    interrupt_once()
    try:
        with watching.watched(out) if watched and out else nullcontext():
            results = rs.run(
                study,
                out,
                limit=limit,
                only=only,
                plugins=plugin or (),
                ray=ray,
                prune=prune,
                force=force,
            )
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from here.", file=sys.stderr, flush=True)
        os._exit(130)  # A normal exit would wait for work that cannot be cancelled.
    with results:
        for note in results.notes():
            print(f"Note: {note}")
    browse = shlex.join(["reasonscope", "dashboard", str(results.path.parent)])
    print(f"Wrote {results.path}. Browse it with: {browse}")


@app.command(hidden=True)
def columns(table: Path, sheet: str | None = None) -> None:
    """Describe a table's columns as JSON. The dashboard asks this of an upload."""
    from reasonscope.precompute.tasks.columns import describe_table

    print(describe_table(table, sheet).model_dump_json())


@app.command()
def rescore(
    folder: RunFolder,
    study: StudyName,
    out: Annotated[Path, Option(help="The new results file, which must not exist yet.")],
    plugin: Plugins = None,
) -> None:
    """Score a run's stored replies with a study's scorers, into a new file. Needs no model."""
    with rs.rescore(folder, study, out, plugin or ()) as results:
        for note in results.notes():
            print(f"Note: {note}")
    print(f"Wrote {results.path}. The new scores are in other_scores and other_effects.")


@app.command()
def init(
    name: Annotated[str, Argument(help="Writes NAME.toml.")],
    preset: Annotated[str | None, Option("--from", help="Start from this preset.")] = None,
) -> None:
    """Write a commented study file to edit."""
    path = rs.init(name, preset)
    dry_run = shlex.join(["reasonscope", "run", str(path), "--dry-run"])
    print(f"Wrote {path}. Edit it, then check it with: {dry_run}")


@app.command()
def serve(
    run: Annotated[Path | None, Option(help="Steer with this run's vectors and model.")] = None,
    model: Annotated[str | None, Option(help="A Hugging Face id or a folder.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    device: Annotated[str, Option(help="auto, cpu, mps or cuda[:N].")] = "auto",
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], Option(help="The weights' precision.")
    ] = "auto",
    memory_gb: Annotated[float | None, Option(min=0.01, help="A cap on memory.")] = None,
    study: Annotated[str | None, Option(hidden=True)] = None,  # from `start`
) -> None:
    """Start the live backend, which speaks OpenAI's API."""
    rs.serve(run, model, host, port, device, dtype, memory_gb, study)


@app.command()
def dashboard(
    folders: Annotated[
        list[Path] | None, Argument(metavar="[DIR]...", help="Runs. By default, those in ./runs.")
    ] = None,
    backend: Annotated[str | None, Option(help="The live backend's URL.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8501,
    studies: Annotated[
        bool | None, Option(help="Let visitors start studies. By default, only on loopback.")
    ] = None,
    study_model: Annotated[
        list[str] | None, Option(help="A model that those studies may use. Repeat it for more.")
    ] = None,
    studies_at_once: Annotated[int, Option(min=1, help="How many of them may run at once.")] = 1,
    studies_gb: Annotated[float, Option(min=0, help="The disk that they may take in all.")] = 5.0,
) -> None:
    """Browse results, which needs neither torch nor a GPU, and start studies."""
    from reasonscope.processes.launch import become_dashboard
    from reasonscope.processes.policy import Policy

    models = (str(Path(m).resolve()) if Path(m).is_dir() else m for m in study_model or ())
    policy = Policy(studies, tuple(models), studies_at_once, studies_gb)
    become_dashboard(folders or [], backend, host, port, policy)


@app.command()
def start(
    study: StudyName = "quick",
    out: Out = None,
    port: Port = 8501,
    backend_port: Annotated[int, Option(min=1, max=65535, help="The backend's port.")] = 8000,
) -> None:
    """Compute a study while the dashboard and a live backend show it. Ctrl-C stops all three."""
    from reasonscope.api.studies import claimed_folder
    from reasonscope.processes.start import run_together

    run_together(study, claimed_folder(study, out), port, backend_port)


@app.command()
def report(
    folder: RunFolder,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the evidence.")] = False,
    html: Annotated[Path | None, Option(help="Write one HTML file that opens offline.")] = None,
    force: Force = False,
) -> None:
    """Print a run's findings."""
    with rs.open(folder) as results:
        if html:
            results.save_report(html, force)
        print(f"Wrote {html}." if html and not as_json else results.report(as_json))


@app.command()
def export(
    folder: RunFolder,
    vector: Annotated[str, Argument(help="A vector's name.")],
    out: Annotated[Path, Option(help="A .safetensors or .gguf file.")],
    strength: Annotated[float | None, Option(help="By default, the one chosen on dev.")] = None,
    force: Force = False,
) -> None:
    """Write a vector, scaled to a strength, for transformers or llama.cpp."""
    with rs.open(folder) as results:
        print(results.export(vector, out, strength, force))


@app.command()
def check(study: StudyName) -> None:
    """Compare our steering and patching with TransformerLens', on the study's model."""
    if not rs.check(study):
        raise typer.Exit(1)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    atexit.register(gc.freeze)  # Python would otherwise spend a second collecting as it exits.
    try:
        with rare_collections():
            app(prog_name="reasonscope")
    except rs.UserError as error:
        sys.exit(f"Error: {error}")
