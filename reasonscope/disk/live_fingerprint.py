"""A hash of a function, class or object as it is in memory, for code that users register.

A notebook's function has no source file, and a plugin's file may have changed since it was loaded.
So a user's code is known by its bytecode, its defaults, its closure and the globals that it reads.
The walk stops at this package's own definitions, which `fingerprint` knows by their source, and at
installed libraries, which are known by their versions.
"""

import copyreg
import dis
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.metadata import entry_points, packages_distributions, version
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from reasonscope.disk.fingerprint import PACKAGE, Name, fingerprint, is_ours
from reasonscope.registry import ENTRY_POINTS

_distributions = cache(packages_distributions)


def live_fingerprint(
    value: Any, without: frozenset[Name] = frozenset()
) -> tuple[str, frozenset[Name]]:
    """Return a hash of `value` and of all that it can reach, and the definitions of this package
    at which the walk stopped. `without` is passed on to `fingerprint`."""
    walk = _Walk()
    found = walk.hash(value)
    roots = frozenset(walk.roots)
    return _hash(found + fingerprint(roots, without)), roots


def _hash(content: str | bytes) -> str:
    return hashlib.sha256(
        content if isinstance(content, bytes) else ascii(content).encode()
    ).hexdigest()


@cache
def _library(module: str) -> list[str] | None:
    """The versions of the installed library that holds a module, or None for a user's module."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return []
    plugins = {plugin.module.partition(".")[0] for plugin in entry_points(group=ENTRY_POINTS)}
    if top in {"__main__", PACKAGE, *plugins}:
        return None
    with suppress(ValueError):  # a module that was made in memory has no spec
        spec = find_spec(top)
        for place in (spec.origin or "", *(spec.submodule_search_locations or ())) if spec else ():
            if {"site-packages", "dist-packages"} & set(Path(place).parts):
                return sorted({version(each) for each in _distributions().get(top, ())})
    return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of the functions and comprehensions inside it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


class _Walk:
    """One walk through everything that a value refers to."""

    def __init__(self) -> None:
        self.roots: set[Name] = set()
        # By id. Each value is kept too, so that no later one can be given its id.
        self._seen: dict[int, tuple[str, Any]] = {}

    def hash(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, str):
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return _hash(bytes(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = f"cycle {len(self._seen)}", value
            contents = [self.hash(each) for each in self._contents(value)]
            if type(value) in (set, frozenset):  # their order differs from process to process
                contents.sort()
            self._seen[id(value)] = _hash(repr([type(value).__name__, contents])), value
        return self._seen[id(value)][0]

    def _contents(self, value: Any) -> list[Any]:
        """The values that make `value` what it is."""
        torch = sys.modules.get("torch")
        if type(value) in (list, tuple, set, frozenset):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if is_ours(type(value).__module__) and hasattr(value, "fingerprint"):  # a loaded model
            return [value.fingerprint()]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._by_name(value.__module__, value.__qualname__) or _class_body(value)
        if isinstance(value, CodeType):  # without its docstring and line numbers
            steps = [(step.opname, step.argval) for step in dis.get_instructions(value)]
            named = [each for each in value.co_consts if isinstance(each, tuple)]  # keyword names
            return [steps, named, value.co_varnames, value.co_exceptiontable]
        if isinstance(value, ModuleType):
            return [value.__name__, _library(value.__name__)]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, cached_property):
            return [value.func]
        if (callable(value) and hasattr(value, "__wrapped__")) or isinstance(value, classmethod):
            return [type(value), value.__wrapped__, getattr(value, "__self__", None)]
        if torch and isinstance(value, torch.Tensor):  # its pickle would hold its address
            raw = (
                (torch.empty(0) if value.is_meta else value.detach())
                .cpu()
                .contiguous()
                .flatten()
                .view(torch.uint8)
            )
            return [str(value.dtype), tuple(value.shape), _hash(raw.numpy().tobytes())]
        return _state(value)

    def _by_name(self, module: str, qualname: str) -> list[Any] | None:
        """What stands for a definition of this package or of a library. None for a user's."""
        if is_ours(module) and "<lambda>" not in qualname:
            self.roots.add((module, qualname.partition(".")[0]))
            return [module, qualname]
        versions = _library(module)
        return None if versions is None else [module, qualname, versions]

    def _function(self, function: FunctionType) -> list[Any]:
        # A decorator's wrapper copies the names of what it wraps, but keeps its globals and code.
        module = function.__globals__.get("__name__", "__main__")
        named = self._by_name(module, function.__code__.co_qualname)
        code = named or [function.__code__, _globals_read(function)]
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                closure.append(cell.cell_contents)
        return [code, closure, function.__defaults__, function.__kwdefaults__, vars(function)]


def _globals_read(function: FunctionType) -> list[tuple[str, Any]]:
    """The globals that a function reads, what it imports, and what it takes from those modules."""
    steps, scope = list(_instructions(function.__code__)), function.__globals__
    names = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
    read = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    found = [(name, scope[name]) for name in dict.fromkeys(read) if name in scope]
    loads = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, step in zip(loads, loads[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # the function may do without it
                name = resolve_name("." * level.argval + step.argval, scope.get("__package__"))
                found.append((name, import_module(name)))
    opened = set()
    for _, module in found:  # it grows as modules turn out to hold others
        if isinstance(module, ModuleType) and module not in opened:
            opened.add(module)
            if _library(module.__name__) is None:
                found += [(name, getattr(module, name)) for name in names if hasattr(module, name)]
    return found


def _class_body(cls: type) -> list[Any]:
    """A user's class: its bases, methods and constants, without the records that Python adds."""
    body = [
        (name, member)
        for name, member in vars(cls).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    ]
    return [cls.__qualname__, cls.__bases__, body]


def _state(value: Any) -> list[Any]:
    """What pickle would save of an object. Of a lock or an open file, only the class counts."""
    try:
        special = copyreg.dispatch_table.get(type(value))
        saved = special(value) if special else value.__reduce_ex__(4)
    except Exception:  # libraries refuse with errors of many sorts
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(saved, str):  # the name of a global, such as a built-in function
        module = getattr(value, "__module__", None) or type(value).__module__
        return [saved, module, _library(module)]
    return [type(value), *(list(each) if isinstance(each, Iterator) else each for each in saved)]
