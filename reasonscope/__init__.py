"""Does a steering vector make a model reason better, or only shift a bias?

This is the Python API, which docs/python.md explains. Each name is imported at its first use, so
reading results needs no torch, and the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reasonscope.api.chat import Chat as Chat
    from reasonscope.api.model import Model as Model
    from reasonscope.api.model import load as load
    from reasonscope.api.results import Run as Run
    from reasonscope.api.results import open as open
    from reasonscope.api.serving import serve as serve
    from reasonscope.api.studies import check as check
    from reasonscope.api.studies import dry_run as dry_run
    from reasonscope.api.studies import init as init
    from reasonscope.api.studies import rescore as rescore
    from reasonscope.api.studies import run as run
    from reasonscope.api.task import Task as Task
    from reasonscope.errors import UserError as UserError
    from reasonscope.precompute.methods import method as method
    from reasonscope.precompute.scorers import scorer as scorer
    from reasonscope.vectors import Vector as Vector

__version__ = "0.1.0"

_MODULES = {
    "api.chat": ("Chat",),
    "api.model": ("Model", "load"),
    "api.results": ("Run", "open"),
    "api.serving": ("serve",),
    "api.studies": ("check", "dry_run", "init", "rescore", "run"),
    "api.task": ("Task",),
    "errors": ("UserError",),
    "precompute.methods": ("method",),
    "precompute.scorers": ("scorer",),
    "vectors": ("Vector",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [name for names in _MODULES.values() for name in names]
