"""Compiles the snippet on standard input, and holds the names and arguments that it uses to the package's."""

import ast
import inspect
import sys
import typing

import gpuring
from gpuring import sim

# What the manual's names stand for. A class stands for its instances.
NAMES = {"gpuring": gpuring, "sim": sim, "decode": gpuring.PointStats}


def resolve(node: ast.AST) -> typing.Any:
    """Returns what an expression means in the package, or None if it is the reader's own."""
    match node:
        case ast.Name(name):
            return NAMES.get(name)
        case ast.Attribute(value, name) if owner := resolve(value):
            if name not in getattr(owner, "__dataclass_fields__", ()):
                return getattr(owner, name)
        case ast.Call(callee, arguments, keywords) if function := resolve(callee):
            own = [None] if "self" in inspect.signature(function).parameters else []
            inspect.signature(function).bind(*own, *arguments, **{k.arg: None for k in keywords if k.arg})
            result = function if inspect.isclass(function) else inspect.signature(function).return_annotation
            return result if inspect.isclass(result) else None
        case ast.Assign([ast.Name(name)], value) if meaning := resolve(value):
            NAMES[name] = meaning
    return None


tree = ast.parse(sys.stdin.read(), sys.argv[1])
compile(tree, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
for part in ast.walk(tree):
    resolve(part)
