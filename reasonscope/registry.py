"""Names for code, so that a study file can choose a method or a scorer and still be only data."""

import pkgutil
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from importlib.metadata import entry_points
from typing import Generic, TypeVar

from reasonscope.errors import UserError

T = TypeVar("T")

ENTRY_POINTS = "reasonscope.plugins"  # each names a module that registers things when imported


class Registry(Generic[T]):
    """Things of one sort, by name. Every module of `package` is searched, so none is listed."""

    def __init__(self, sort: str, package: str) -> None:
        self._sort, self._package = sort, package
        self._registered: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """A decorator. Running a notebook's cell again replaces what it registered before."""

        def keep(thing: T) -> T:
            self._registered[name] = thing
            return thing

        return keep

    @cached_property
    def _found(self) -> dict[str, T]:
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")
        for plugin in entry_points(group=ENTRY_POINTS):
            plugin.load()
        return self._registered

    def __getitem__(self, name: str) -> T:
        if name not in self._found:
            raise UserError(
                f'There is no {self._sort} "{name}". Choose from: {", ".join(sorted(self._found))}'
                "; or register your own, and give its file to `run --plugin`."
            )
        return self._found[name]
