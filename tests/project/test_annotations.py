"""Annotations that name something imported only for type checking."""

import sys

from obsray.base.signatures import resolved_signature, signature
from tests.support.programs import run_script

# Before 3.14, such a name has to be quoted.
MISSING = "Frame" if sys.version_info >= (3, 14) else "'Frame'"
DEFINITIONS = f"""
    import dataclasses, functools, typing

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)
        return wrapper

    @dataclasses.dataclass
    class Job:
        rows: {MISSING}
        more: list[{MISSING}] | None = None

    class Pair(typing.NamedTuple):
        left: {MISSING}

    @logged
    def size(job: Job, pair: Pair, unused: {MISSING} = None) -> list[{MISSING}]:
        return len(job.rows) + pair.left

    class Sizer:
        last: {MISSING}

        def __init__(self, start: {MISSING}):
            self.start = start

        def size(self, rows: {MISSING}) -> int:
            return self.start + len(rows)
"""


def defined(parameters):
    names = {}
    exec(f"def function({parameters}) -> {MISSING}: pass", names)
    return names["function"]


def test_an_unknown_name_does_not_hide_the_parameters():
    assert list(signature(defined(f"rows: {MISSING}, limit: int = 3")).parameters) == ["rows", "limit"]


def test_the_annotations_beside_an_unknown_name_are_evaluated():
    parameters = resolved_signature(defined(f"rows: {MISSING}, limit: 'int'")).parameters
    assert parameters["limit"].annotation is int


def test_such_code_can_be_pickled(tmp_path):
    program = """
    import subprocess, sys
    from obsray.base import pickling

    load = "import pickle, sys; f, job, pair, cls = pickle.load(sys.stdin.buffer)"
    load += "; print(f(job, pair), cls(1).size([0]))"
    subprocess.run([sys.executable, "-c", load], input=pickling.dumps((size, Job("abc"), Pair(1), Sizer)))
    """
    assert run_script(DEFINITIONS + program, tmp_path).stdout == "4 2\n"


def test_such_code_runs_as_tasks_and_actors(tmp_path):
    program = """
    import obsray

    obsray.init(num_cpus=1)
    print(obsray.get(obsray.remote(size).remote(Job("abc"), Pair(1))))
    print(obsray.get(obsray.remote(Sizer).remote(1).size.remote("a")))
    """
    assert run_script(DEFINITIONS + program, tmp_path).stdout == "4\n2\n"
