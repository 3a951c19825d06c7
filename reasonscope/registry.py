"""Names for code, so that a study file can choose a method or a scorer and still be only data."""

import pkgutil
import sys
import traceback
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

from reasonscope.errors import UserError

T = TypeVar("T")

ENTRY_POINTS = "reasonscope.plugins"  # each names a module that registers things when imported


def load_plugin(path: str | Path) -> None:
    """Run a user's Python file, so that what it defines is registered.

    Loading it again picks up edits. A file that is missing or fails raises a UserError.
    """
    path = Path(path).expanduser()
    module = ModuleType(f"reasonscope_plugin_{path.stem}")
    module.__file__ = str(path.resolve())
    # Dataclasses look their module up while it runs. Afterwards it must not be importable, so that
    # Ray sends its functions to the workers whole, and not just their names.
    sys.modules[module.__name__] = module
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == module.__file__]
        raise UserError(
            f"Cannot load the plugin {path}{lines[-1] if lines else ''}: "
            f"{type(error).__name__}: {error}"
        ) from error
    finally:
        del sys.modules[module.__name__]


class Registry(Generic[T]):
    """Things of one sort, by name. Every module of `package` is searched, so none is listed."""

    def __init__(self, sort: str, package: str) -> None:
        self._sort, self._package = sort, package
        self._registered: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """Return a decorator that keeps a thing under `name`, in place of any earlier one."""

        def keep(thing: T) -> T:
            self._registered[name] = thing
            return thing

        return keep

    @cached_property
    def _found(self) -> dict[str, T]:
        earlier = dict(self._registered)
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")
        for plugin in entry_points(group=ENTRY_POINTS):
            try:
                plugin.load()
            except Exception as error:
                raise UserError(
                    f"Cannot load the plugin {plugin.value}: {error!r}. Mend or uninstall it."
                ) from error
        # What a user registered under a built-in name wins, whichever was imported first.
        self._registered |= earlier
        return self._registered

    def __getitem__(self, name: str) -> T:
        if name not in self._found:
            raise UserError(
                f'There is no {self._sort} "{name}". Choose from: {", ".join(sorted(self._found))}'
                "; or register your own, and give its file to `run --plugin`."
            )
        return self._found[name]
