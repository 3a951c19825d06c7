"""The command line. Each command imports what it needs, so that --help is instant."""

import os
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from reasonscope.errors import UserError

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
Force = Annotated[bool, Option("--force", help="Replace a file that this command did not write.")]


def _folder(study: str, out: Path | None) -> Path:
    return out or Path("runs", Path(study).name.removesuffix(".toml"))


@app.command()
def run(
    study: StudyName,
    out: Out = None,
    limit: Annotated[int | None, Option(min=1, help="At most this many items in a split.")] = None,
    only: Annotated[str | None, Option(help="Only this stage, and those that it needs.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the study, show prompts and estimate the cost.")
    ] = False,
    ray: Annotated[str | None, Option(help="A Ray address, local, or local:WORKERS.")] = None,
    prune: Annotated[
        bool, Option("--prune", help="At the end, delete work kept from other settings.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Take over a folder with other results, and keep a copy.")
    ] = False,
) -> None:
    """Compute or resume a study."""
    from rich.console import Console

    from reasonscope.study.files import load_study

    settings = load_study(study, limit)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if dry_run:
        from reasonscope.precompute.preview import preview

        return preview(settings, console)
    from reasonscope.precompute.runtime.ownership import claim

    folder = _folder(study, out)
    claim(folder, study, force)  # before the seconds that torch takes to load
    from reasonscope.precompute.runtime.runner import run_study
    from reasonscope.processes.start import interrupt_once
    from reasonscope.store import Results

    interrupt_once()
    try:
        run_study(
            settings, folder, only, source=study, ray=ray, console=console, prune=prune, force=force
        )
    except KeyboardInterrupt:
        console.show_cursor()
        print("Stopped. The same command resumes from here.", file=sys.stderr, flush=True)
        os._exit(130)  # a normal exit would wait for the batches in flight
    with Results(folder) as results:
        for note in results.column("SELECT message FROM notes WHERE kind <> 'cut_off'"):
            console.print(f"Note: {note}")
        browse = shlex.join(["reasonscope", "dashboard", str(folder)])
        console.print(f"Wrote {results.path}. Browse it with: {browse}")


@app.command()
def init(
    name: Annotated[str, Argument(help="Writes NAME.toml.")],
    preset: Annotated[str | None, Option("--from", help="Start from this preset.")] = None,
) -> None:
    """Write a commented study file to edit."""
    from reasonscope.study.files import write_study

    path = write_study(name, preset)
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
    from reasonscope import store
    from reasonscope.backend import server
    from reasonscope.disk import weights
    from reasonscope.study.files import load_study

    if study:
        server.serve_study(load_study(study), _folder(study, run), host, port)
    else:
        if run and store.stamp(run):
            with store.Results(run) as results:
                weights.check_run(results, partial(print, flush=True))
        server.serve(run, model, host, port, device, dtype, memory_gb)


@app.command()
def dashboard(
    folders: Annotated[
        list[Path] | None, Argument(metavar="[DIR]...", help="Runs. By default, those in ./runs.")
    ] = None,
    backend: Annotated[str | None, Option(help="The live backend's URL.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8501,
) -> None:
    """Browse results. Needs neither torch nor a GPU."""
    from reasonscope.processes.launch import dashboard_command
    from reasonscope.processes.listening import bind, url

    for folder in folders or []:
        if not folder.exists() or folder.suffix == ".toml":
            raise UserError(f"There is no run at {folder}. Give a folder that `run --out` wrote.")
        if not (folder / "results.duckdb").exists() and any(folder.glob("*/results.duckdb")):
            raise UserError(f"{folder} is a folder of runs. For all of them, give {folder}/*")
    if backend and not backend.startswith(("http://", "https://")):
        raise UserError(f"--backend {backend} is no URL. Write it like http://127.0.0.1:8000.")
    bind(host, port).close()
    argv, environment = dashboard_command(folders or [], backend, host, port)
    print(f"Dashboard: {url(host, port)}", flush=True)
    os.execve(argv[0], argv, environment)


@app.command()
def start(
    study: StudyName = "quick",
    out: Out = None,
    port: Port = 8501,
    backend_port: Annotated[int, Option(min=1, max=65535, help="The backend's port.")] = 8000,
) -> None:
    """Compute a study while the dashboard and a live backend show it. Ctrl-C stops all three."""
    from reasonscope.precompute.runtime.ownership import claim
    from reasonscope.processes.start import run_together
    from reasonscope.study.files import load_study

    load_study(study)  # a mistyped name is no other study
    claim(_folder(study, out), study)
    run_together(study, _folder(study, out), port, backend_port)


@app.command()
def report(
    folder: RunFolder,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the evidence.")] = False,
    html: Annotated[Path | None, Option(help="Write one HTML file that opens offline.")] = None,
    force: Force = False,
) -> None:
    """Print a run's findings."""
    from reasonscope.views.report import write_report

    write_report(folder, as_json, html, force)


@app.command()
def export(
    folder: RunFolder,
    vector: Annotated[str, Argument(help="A vector's name.")],
    out: Annotated[Path, Option(help="A .safetensors or .gguf file.")],
    strength: Annotated[float | None, Option(help="By default, the one chosen on dev.")] = None,
    force: Force = False,
) -> None:
    """Write a vector, scaled to a strength, for transformers or llama.cpp."""
    from reasonscope.vectors.export import export_vector

    print(export_vector(folder, vector, out, strength, force))


@app.command()
def check(study: StudyName) -> None:
    """Compare our steering and patching with TransformerLens', on the study's model."""
    from reasonscope.study.files import load_study

    settings = load_study(study)
    from reasonscope.precompute import check

    if not check.check(settings):
        raise typer.Exit(1)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="reasonscope")
    except UserError as error:
        sys.exit(f"Error: {error}")
