"""Finds a function and its parameters in Python source, in any folders, without importing any of it."""

import ast
import builtins
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Absent(Exception):
    """The source does not have it. The message says which part."""


class Opaque(Exception):
    """Only running the code would tell."""


class _Standard(Opaque):
    """It comes from Python itself, so as a base class it has none of an engine's methods."""


class Module(NamedTuple):
    """A module or package that was found on disk."""

    name: str
    file: Path | None  # None for a namespace package
    folders: tuple[Path, ...]  # a package's `__path__`


class _Definition(NamedTuple):
    """A class or a function, with the module that defines it."""

    module: Module
    node: ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


_Found = Module | _Definition
_MAX_DEPTH = 40


class Source:
    """The Python source in some folders, parsed as it is needed."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = tuple(folders)
        self._bodies: dict[Path, list[ast.stmt]] = {}
        self._following: set[tuple[int, str]] = set()

    def parameters(self, target: str) -> list[str]:
        """The parameters of `module:Class.method`, through re-exports, aliases and base classes."""
        module, _, path = target.partition(":")
        found: _Found = self.module(module)
        for name in path.split("."):
            found = self._member(found, name)
        if isinstance(found, Module) or isinstance(found.node, ast.ClassDef):
            raise Absent(f"{path} is not a function")
        given = found.node.args
        every = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
        return [each.arg for each in every if each]

    def module(self, name: str) -> Module:
        found = Module("", None, self.folders)
        for part in name.split("."):
            found = _submodule(found, part)
        return found

    def _body(self, module: Module) -> list[ast.stmt]:
        if module.file is None:
            return []
        if module.file not in self._bodies:
            try:
                self._bodies[module.file] = ast.parse(module.file.read_bytes()).body
            except (OSError, SyntaxError, ValueError, RecursionError) as error:
                raise Opaque(f"{module.file} cannot be parsed: {error}") from None
        return self._bodies[module.file]

    def _member(self, owner: _Found, name: str) -> _Found:
        if isinstance(owner, Module):
            if found := self._bound_in(owner, self._body(owner), name):
                return found
            try:
                return _submodule(owner, name)
            except Absent:
                if any(getattr(each, "name", None) == "__getattr__" for each in self._body(owner)):
                    raise Opaque(f"{owner.name} makes its attributes at run time") from None
                raise Absent(f"{owner.name} has no {name}") from None
        if not isinstance(owner.node, ast.ClassDef):
            raise Opaque(f"{owner.node.name} is a function")
        if found := self._of_class(owner.module, owner.node, name, 0):
            return found
        if name == "__init__" and owner.node.decorator_list:
            raise Opaque(f"a decorator may make {owner.node.name}.__init__")
        raise Absent(f"{owner.node.name} has no {name}")

    def _of_class(self, module: Module, node: ast.ClassDef, name: str, depth: int) -> _Found | None:
        if found := self._bound_in(module, node.body, name):
            return found
        unread = None
        for expression in node.bases if depth < _MAX_DEPTH else ():
            try:
                base = self._evaluate(module, [], expression)
                if not isinstance(base, _Definition) or not isinstance(base.node, ast.ClassDef):
                    raise Opaque
                if found := self._of_class(base.module, base.node, name, depth + 1):
                    return found
            except _Standard:
                continue
            except (Absent, Opaque):
                unread = ast.unparse(expression)
        if unread:
            raise Opaque(f"{node.name} may inherit {name} from {unread}, whose source was not found")
        return None

    def _bound_in(self, module: Module, body: list[ast.stmt], name: str) -> _Found | None:
        """The last binding that leads to a definition, so that a wrapped or fallback one gives way to the real."""
        key, failure = (id(body), name), None
        if key in self._following:  # modules that import from each other, or `name = name`
            return None
        self._following.add(key)
        try:
            for statement in reversed(list(_flattened(body))):
                try:
                    if found := self._binding(module, body, statement, name):
                        return found
                except (Absent, Opaque) as error:
                    failure = failure or error
        finally:
            self._following.discard(key)
        if failure:
            raise failure
        return None

    def _binding(self, module: Module, body: list[ast.stmt], statement: ast.stmt, name: str) -> _Found | None:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if statement.name == name:
                return _Definition(module, statement)
            case ast.Assign(targets=[ast.Name(id=bound)], value=value) if bound == name:
                return self._evaluate(module, body, value)
            case ast.AnnAssign(target=ast.Name(id=bound), value=ast.expr() as value) if bound == name:
                return self._evaluate(module, body, value)
            case ast.Import():
                for alias in statement.names:
                    imported = alias.name if alias.asname else alias.name.partition(".")[0]
                    if (alias.asname or imported) == name:
                        return self._imported(imported)
            case ast.ImportFrom():
                return self._imported_from(module, statement, name)
        return None

    def _imported_from(self, module: Module, statement: ast.ImportFrom, name: str) -> _Found | None:
        origin = statement.module or ""
        if statement.level:
            parts = module.name.split(".")
            kept = len(parts) - statement.level + bool(module.folders)
            origin = ".".join(filter(None, [*parts[:kept], origin]))
        for alias in statement.names:
            if (alias.asname or alias.name) == name:
                return self._member(self._imported(origin), alias.name)
            if alias.name == "*":
                with suppress(Absent, Opaque):
                    starred = self._imported(origin)
                    return self._bound_in(starred, self._body(starred), name)
        return None

    def _imported(self, name: str) -> Module:
        if name.partition(".")[0] in sys.stdlib_module_names:
            raise _Standard(f"{name} is in the standard library")
        return self.module(name)

    def _evaluate(self, module: Module, scope: list[ast.stmt], expression: ast.expr) -> _Found:
        match expression:
            case ast.Name(id=name):
                if found := self._bound_in(module, scope, name) or self._bound_in(module, self._body(module), name):
                    return found
                if hasattr(builtins, name):
                    raise _Standard(f"{name} is built in")
            case ast.Attribute(value=value, attr=name):
                return self._member(self._evaluate(module, scope, value), name)
            case ast.Subscript(value=value):  # Base[T]
                return self._evaluate(module, scope, value)
        raise Opaque(f"{ast.unparse(expression)[:60]} is worked out at run time")


def _submodule(package: Module, part: str) -> Module:
    name, namespace = f"{package.name}.{part}".lstrip("."), []
    for folder in package.folders:
        if (file := folder / part / "__init__.py").is_file():
            return Module(name, file, (file.parent,))
        if (file := folder / f"{part}.py").is_file():
            return Module(name, file, ())
        if any(each for ending in ("so", "*.so", "pyc") for each in folder.glob(f"{part}.{ending}")):
            raise Opaque(f"{name} is compiled")
        if (folder / part).is_dir():
            namespace.append(folder / part)
    if not namespace:
        raise Absent(f"there is no module {name}")
    return Module(name, None, tuple(namespace))


def _flattened(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of one scope, the least sure first: those under an `if`, and fallbacks before their `try`."""
    for statement in sorted(body, key=lambda each: not isinstance(each, ast.If)):
        match statement:
            case ast.If():
                yield from _flattened([*statement.orelse, *statement.body])
            case ast.Try():
                fallbacks = [each for handler in statement.handlers for each in handler.body]
                yield from _flattened([*fallbacks, *statement.body, *statement.orelse, *statement.finalbody])
            case ast.With():
                yield from _flattened(statement.body)
            case _:
                yield statement
