"""Signatures of users' functions, whose annotations may name what is imported only for type checking."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, which from Python 3.14 evaluates annotations and raises for an unknown name."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def resolved_signature(function: Callable[..., Any]) -> inspect.Signature:
    """The same, with each annotation that is text evaluated. One that cannot be is left as it is."""
    found = signature(function)
    with contextlib.suppress(NameError, AttributeError):
        return inspect.signature(function, eval_str=True)
    names = getattr(inspect.unwrap(function), "__globals__", {})

    def resolved(annotation: Any) -> Any:
        with contextlib.suppress(NameError, AttributeError):
            return eval(annotation, names) if isinstance(annotation, str) else annotation
        return annotation

    parameters = [each.replace(annotation=resolved(each.annotation)) for each in found.parameters.values()]
    return found.replace(parameters=parameters, return_annotation=resolved(found.return_annotation))
