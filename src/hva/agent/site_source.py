"""Finds the mistakes in a checks file that would not show when it runs, or only on a faulty machine."""

import ast

from hva.diagnose.table import cause_of
from hva.model.errors import UsageError

_DECORATORS = ("check", "host_check")
_REPORTERS = ("error", "warn", "report")


def refuse_latent_mistakes(tree: ast.Module, path: str) -> None:
    """Raises UsageError for a decorator that lacks its `@`, or a cause that nothing has declared."""
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Name(name), keywords=keywords)) if name in _DECORATORS and (
                name == "host_check" or any(each.arg == "category" for each in keywords)
            ):
                raise UsageError(f"{path}:{node.lineno}: {name}(...) declares nothing without an @ before it")
            case ast.FunctionDef():
                _refuse_unknown_causes(node, path)


def _refuse_unknown_causes(function: ast.FunctionDef, path: str) -> None:
    typed = ((each.arg, ast.unparse(each.annotation)) for each in function.args.args if each.annotation)
    machines = {name for name, kind in typed if kind in ("Machine", "hva.Machine")}
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), method), [ast.Constant(str(code)), _, *_]) if (
                owner in machines and method in _REPORTERS
            ):
                try:
                    cause_of(code)
                except ValueError as error:
                    raise UsageError(f"{path}:{node.lineno}: {error}") from None
