"""Annotations that name something imported only for type checking."""

import sys

from obsray.common.signatures import resolved_signature, signature

# Before 3.14, such a name has to be quoted.
MISSING = "Frame" if sys.version_info >= (3, 14) else "'Frame'"


def defined(parameters):
    names = {}
    exec(f"def function({parameters}) -> {MISSING}: pass", names)
    return names["function"]


def test_an_unknown_name_does_not_hide_the_parameters():
    assert list(signature(defined(f"rows: {MISSING}, limit: int = 3")).parameters) == ["rows", "limit"]


def test_the_annotations_beside_an_unknown_name_are_evaluated():
    parameters = resolved_signature(defined(f"rows: {MISSING}, limit: 'int'")).parameters
    assert parameters["limit"].annotation is int
