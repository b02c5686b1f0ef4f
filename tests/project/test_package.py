"""The wheel, the generated code and the types that users see."""

import os
import re
import site
import subprocess
import sys
import tomllib
import venv

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import obsray
from tests.support.programs import ROOT, require_module, write_script


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_works_away_from_the_checkout(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    # This environment's libraries, without its `.pth` files, one of which leads to the checkout.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    program = """
        import urllib.request, obsray
        assert "site-packages" in obsray.__file__
        url = obsray.init(num_cpus=1).dashboard_url
        assert obsray.get(obsray.remote(lambda: 6 * 7).remote()) == 42
        request = urllib.request.Request(f"http://{url}", headers={"Authorization": "Bearer secret"})
        assert b"<html" in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    """
    sink = tmp_path / "events.jsonl"
    env = os.environ | {"PYTHONPATH": "", "OBSRAY_TOKEN": "secret", "OBSRAY_EXPORTERS": sink.as_uri()}
    run(python, write_script(program, tmp_path), cwd=tmp_path, env=env)
    assert "task.finished" in run(python.with_name("obsray"), "events", cwd=tmp_path, env=env)
    assert "task.finished" in sink.read_text()
    assert (packages / "obsray/py.typed").exists()


def test_the_code_generated_from_the_protos_is_current(tmp_path):
    """The generator here may be a newer one, so what the code describes is compared, and not its text."""
    run(sys.executable, ROOT / "protos/generate.py", tmp_path)

    def described(root):
        pattern = r"AddSerializedFile\(.*|class \w+|def \w+"
        files = (root / "obsray/wire/protos").glob("*_pb2*")
        return {path.name: re.findall(pattern, path.read_text()) for path in files}

    assert described(tmp_path) == described(ROOT)


def test_the_generated_code_runs_on_the_oldest_protobuf_and_grpcio_that_are_allowed():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    floors = {need.name: Version(min(it.version for it in need.specifier)) for need in needs}
    code = "".join(path.read_text() for path in (ROOT / "obsray/wire/protos").glob("*.py"))
    for name, mark in (("protobuf", "Protobuf Python Version: "), ("grpcio", "GRPC_GENERATED_VERSION = '")):
        assert max(map(Version, re.findall(rf"{mark}([\d.]+)", code))) <= floors[name]


def test_import_loads_nothing_heavy():
    loaded = run(sys.executable, "-c", f"import sys, {obsray.__name__}; print(*sys.modules)").split()
    assert not {"grpc", "pyarrow", "numpy", "duckdb", "opentelemetry.sdk", "ray"} & set(loaded)


@pytest.mark.timeout(900)  # mypy starts without a cache.
def test_a_type_checker_sees_through_remote(tmp_path):
    require_module("mypy")
    program = """
        import obsray

        @obsray.remote
        def length(text: str) -> int:
            return len(text)

        @obsray.remote(num_cpus=2)
        def half(number: int) -> float:
            return number / 2

        reveal_type(obsray.get(half.remote(length.remote("abc"))))
        reveal_type(obsray.get([length.options(name="x").remote("abc")]))
        reveal_type(obsray.get(obsray.put(b"")))
        length.remote(3)
    """
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n")
    command = [sys.executable, "-m", "mypy", write_script(program, tmp_path)]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.replace(
        "builtins.", ""
    )
    assert all(f'Revealed type is "{kind}"' in said for kind in ("float", "list[int]", "bytes")), said
    assert said.count(": error:") == 1 and ":15: error" in said
