"""A hash of the code that a function can reach, and of the library versions that it computes with.

Names are followed through the source, from one top-level definition to the next. So a change to a
page leaves every fingerprint alone, and a change to grading leaves that of generation alone.
Comments, docstrings and layout do not count.
"""

import ast
import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

Name = tuple[str, str]  # a module, and a top-level name in it

PACKAGE = "reasonscope"
_EVERYTHING, _ON_IMPORT = "*", "<import>"
# These libraries only store, fetch or show, so their versions are left out. So is Triton's, which
# follows from torch's and is missing on a CPU.
_PLUMBING = {
    *("diskcache", "duckdb", "filelock", "huggingface_hub", "platformdirs", "psutil", "pyarrow"),
    *("pydantic", "ray", "requests", "rich", "safetensors", "tqdm", "triton", "urllib3"),
    *sys.stdlib_module_names,
}
_DISTRIBUTIONS = {"sklearn": ["scikit-learn"], "transformers": ["transformers", "tokenizers"]}


def _read_package() -> dict[str, bytes]:
    root = Path(__file__).parents[1]
    # In a checkout two folders are links, which `rglob` follows only if it starts in them.
    files = {
        file for top in root.iterdir() for file in (top, *top.rglob("*.py")) if file.suffix == ".py"
    }
    return {
        ".".join([PACKAGE, *file.relative_to(root).with_suffix("").parts]): file.read_bytes()
        for file in files
        if file.is_file()
    }


# Read at once, so that an upgrade during a run is not taken for the code that is running.
_SOURCES = _read_package()


def name_of(definition: Any) -> Name:
    """Return the Name of a function or class, or of the top-level one that holds it."""
    return definition.__module__, definition.__qualname__.partition(".")[0]


def is_ours(module: str) -> bool:
    """Return whether the module of this dotted name is part of this package."""
    return module in _SOURCES or f"{module}.__init__" in _SOURCES


@cache
def fingerprint(roots: frozenset[Name], without: frozenset[Name] = frozenset()) -> str:
    """Return a hash of the roots and of all that they reach in this package.

    The definitions in `without` are not followed.
    """
    names, libraries = reach(roots, without)
    code = [(*name, _definition(name).code) for name in sorted(names)]
    versions = [_versions(library) for library in sorted(libraries)]
    return hashlib.sha256(repr((code, versions)).encode()).hexdigest()[:32]


def reach(
    roots: frozenset[Name], without: frozenset[Name] = frozenset()
) -> tuple[set[Name], set[str]]:
    """The definitions that the roots can reach, and the libraries that those compute with."""
    names, libraries, waiting = set(), set(), list(roots)
    while waiting:
        if (name := waiting.pop()) not in names and name not in without:
            names.add(name)
            waiting += [*_definition(name).names, (name[0], _ON_IMPORT)]
            libraries |= _definition(name).libraries
    return {name for name in names if _definition(name).code}, libraries - _PLUMBING


@cache
def _versions(library: str) -> list[str]:
    found = []
    for distribution in _DISTRIBUTIONS.get(library, [library]):
        with suppress(PackageNotFoundError):  # an optional one
            # One release serves every device, whether it ends in +cpu or +cu128.
            found.append(f"{distribution} {version(distribution).partition('+')[0]}")
    return found


@dataclass
class _Module:
    """By name: the statements that define it, and the dotted paths that are imported as it."""

    statements: dict[str, list[ast.stmt]] = field(default_factory=lambda: defaultdict(list))
    imports: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


@dataclass
class _Definition:
    code: str = ""  # a hash; empty for a name that the module only imports, or lacks
    names: set[Name] = field(default_factory=set)
    libraries: set[str] = field(default_factory=set)


@cache
def _module(name: str) -> _Module:
    own = name if name in _SOURCES else f"{name}.__init__"
    source = _SOURCES.get(own, b"")
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    if not is_ours(name) and file.suffix == ".py":  # a root may be the caller's own code
        source = file.read_bytes()
    module, tree = _Module(), ast.parse(source)
    for node in _statements(tree):  # an import inside a function counts for the whole module
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                module.imports[alias.asname or top].add(alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), own.rpartition(".")[0])
            for alias in node.names:
                module.imports[alias.asname or alias.name].add(f"{origin}.{alias.name}")
    for statement in tree.body:
        for defined in _defined_by(statement, module):
            module.statements[defined].append(statement)
    return module


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


def _defined_by(statement: ast.stmt, module: _Module) -> list[str]:
    """The names that a statement defines. One with other effects counts for its whole module."""
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
            return []
        case ast.If(ast.Name("TYPE_CHECKING")):
            return []
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return [name]
        case ast.Assign([ast.Tuple(targets)]) if all(type(each) is ast.Name for each in targets):
            return [ast.unparse(each) for each in targets]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            # A decorator of the module's own may put the definition in a registry.
            used = (node for each in statement.decorator_list for node in ast.walk(each))
            own = any(isinstance(node, ast.Name) and node.id in module.statements for node in used)
            return [statement.name, _ON_IMPORT] if own else [statement.name]
    return [_ON_IMPORT]


@cache
def _definition(name: Name) -> _Definition:
    module, definition = _module(name[0]), _Definition()
    if name[1] == _EVERYTHING:
        return _Definition(names={(name[0], each) for each in module.statements})
    paths = {name[1]} if name[1] in module.imports else set()
    if statements := module.statements.get(name[1]):
        definition.code = hashlib.sha256(repr(_shape(statements, paths)).encode()).hexdigest()
    for first, dot, rest in (path.partition(".") for path in paths):
        if first in module.statements:
            definition.names.add((name[0], first))
        for imported in module.imports.get(first, ()):
            if (library := imported.partition(".")[0]) == PACKAGE:
                definition.names.add(_resolve(imported + dot + rest))
            else:
                definition.libraries.add(library)
    return definition


def _resolve(path: str) -> Name:
    """The longest start of the path that is a module, and the name after it."""
    module, *rest = path.split(".")
    while rest and is_ours(f"{module}.{rest[0]}"):
        module += f".{rest.pop(0)}"
    return module, rest[0] if rest else _EVERYTHING


def _shape(node: Any, paths: set[str]) -> Any:
    """The syntax as plain data, the same in every Python. Adds its dotted names to `paths`."""
    if isinstance(node, list):
        return [_shape(each, paths) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    if path := _dotted(node):
        paths.add(path)
        return "Name", path
    fields = ((key, value) for key, value in ast.iter_fields(node) if value not in (None, []))
    return type(node).__name__, [(key, _shape(value, paths)) for key, value in fields]


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (start := _dotted(node.value)):
        return f"{start}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
