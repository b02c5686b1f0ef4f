import json

import pytest

from obsray.cli import environments
from obsray.runtime.environments import spec
from obsray.runtime_env import RuntimeEnv, RuntimeEnvConfig


def test_the_normal_form_is_json_and_checking_it_again_changes_nothing(tmp_path):
    given = {
        "pip": ("a==1", "a==1", "b"),
        "working_dir": tmp_path,
        "py_modules": [json],
        "env_vars": {},
        "conda": None,
        "_ray_commit": "abc",
        "config": RuntimeEnvConfig(setup_timeout_seconds=5),
    }
    normal = spec.validate(given)
    assert normal["pip"] == {"packages": ["a==1", "b"]}
    assert normal["py_modules"] == list(json.__path__)
    assert normal.keys() == {"pip", "working_dir", "py_modules", "config"}
    assert spec.validate(normal) == normal == RuntimeEnv.deserialize(RuntimeEnv(**given).serialize())


@pytest.mark.parametrize(
    ("env", "error", "words"),
    [
        (["pip"], TypeError, "runtime_env must be a dict"),
        ({"pips": []}, ValueError, "no field 'pips'"),
        ({"container": {"image": "x"}}, ValueError, "'container' is not supported"),
        ({"env_vars": {"A": 1}}, TypeError, "['env_vars']['A'] must be a string"),
        ({"env_vars": {"A=B": "1"}}, ValueError, "cannot name an environment variable"),
        ({"pip": ["a"], "conda": "base"}, ValueError, "one of pip and conda"),
        ({"pip": "requests"}, ValueError, "requests: No such file"),
        ({"pip": {"pip_check": True}}, ValueError, "needs the key 'packages'"),
        ({"uv": {"packages": ["a"], "pip_check": True}}, ValueError, "no key 'pip_check'"),
        ({"py_modules": "one"}, TypeError, "must be a list"),
        ({"working_dir": "ftp://host/a.zip"}, ValueError, "ftp:// is not supported"),
        ({"working_dir": "https://host/folder"}, ValueError, "must name an archive"),
        ({"config": {"setup_timeout_seconds": 0}}, ValueError, "must be positive"),
    ],
)
def test_a_wrong_environment_is_refused_by_name(env, error, words):
    with pytest.raises(error) as caught:
        spec.validate(env)
    assert words in str(caught.value)


def test_a_requirements_file_is_read_with_those_it_includes(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/base.txt").write_bytes("numpy>=2\r\n".encode("utf-16"))
    (tmp_path / "r.txt").write_text(
        "# tools\n-r more/base.txt\n\nx==1 \\\n  --hash=sha256:ab  # pinned\ny @ https://h/y.zip#egg=y\n"
    )
    packages = spec.validate({"pip": str(tmp_path / "r.txt")})["pip"]["packages"]
    assert [line.split() for line in packages] == [
        ["numpy>=2"],
        ["x==1", "--hash=sha256:ab"],
        ["y", "@", "https://h/y.zip#egg=y"],
    ]
    (tmp_path / "more/base.txt").write_text("-r ../r.txt")
    with pytest.raises(ValueError, match="includes itself"):
        spec.validate({"pip": str(tmp_path / "r.txt")})


def test_a_conda_file_is_read_without_its_name(tmp_path):
    (tmp_path / "e.yml").write_text(
        "name: mine\nchannels: [conda-forge]\ndependencies:\n  - scipy\n  - pip: [a]\n"
    )
    conda = spec.validate({"conda": str(tmp_path / "e.yml")})["conda"]
    assert conda == {"channels": ["conda-forge"], "dependencies": ["scipy", {"pip": ["a"]}]}


def test_a_conda_file_may_end_in_capitals_and_an_empty_one_is_named(tmp_path):
    (tmp_path / "E.YML").write_text("dependencies: [scipy]")
    assert spec.validate({"conda": tmp_path / "E.YML"}) == {"conda": {"dependencies": ["scipy"]}}
    (tmp_path / "E.YML").write_text("")
    with pytest.raises(ValueError, match=r"E\.YML is no environment file"):
        spec.validate({"conda": tmp_path / "E.YML"})


def test_a_child_adds_to_its_parents_variables_and_replaces_its_other_fields():
    parent = {"env_vars": {"A": "1", "B": "1"}, "pip": {"packages": ["a"]}, "working_dir": "gcs://p.zip"}
    child = {"env_vars": {"B": "2"}, "uv": {"packages": ["b"]}}
    assert spec.merge(parent, child) == {
        **child,
        "env_vars": {"A": "1", "B": "2"},
        "working_dir": "gcs://p.zip",
    }
    assert spec.merge(parent, {}) == spec.merge({}, parent) == parent


def test_the_digest_follows_content_and_not_order():
    one, other = ({"env_vars": dict(pairs)} for pairs in (["A1", "B2"], ["B2", "A1"]))
    assert spec.digest(one) == spec.digest(other) != spec.digest({"env_vars": {"A": "1"}})


@pytest.mark.parametrize(
    "line", ["-c pins.txt", "-cpins.txt", "--constraint 'pins.txt'", "--cons=p${REST}.txt"]
)
def test_every_spelling_of_a_constraints_file_is_read(tmp_path, monkeypatch, line):
    monkeypatch.setenv("REST", "ins")
    (tmp_path / "pins.txt").write_text("a<2\n-r also.txt\n")
    (tmp_path / "also.txt").write_text("lo\\\nng\n")
    (tmp_path / "r.txt").write_text(f"{line}\na\n")
    wanted = {"packages": ["long", "a"], "constraints": ["a<2"]}
    assert spec.validate({"pip": tmp_path / "r.txt"})["pip"] == wanted
    assert spec.validate({"uv": [line, "a"], "working_dir": tmp_path})["uv"] == wanted


def test_a_listed_file_of_a_remote_working_dir_is_left_to_the_node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.txt").write_text("not-this-one")
    env = spec.validate({"pip": ["-r r.txt"], "working_dir": "https://host/code.zip"})
    assert env["pip"] == {"packages": ["-r '${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/r.txt'"]}
    assert spec.validate(env) == env


def test_a_conda_file_names_requirements_beside_it(tmp_path):
    (tmp_path / "r.txt").write_text("a\n-c c.txt")
    (tmp_path / "c.txt").write_text("a<2")
    (tmp_path / "e.yml").write_text("name: 2024\ndependencies:\n  - pip: [-r r.txt]\n")
    env = spec.validate({"conda": tmp_path / "e.yml"})
    assert env == spec.validate(env) == {"conda": {"dependencies": [{"pip": ["a"], "constraints": ["a<2"]}]}}


def test_a_yaml_file_keeps_variables_as_they_are_written(tmp_path):
    (tmp_path / "env.yaml").write_text(
        "env_vars: {<<: {PORT: 8000}, V: 1.10, ON: no, N: &n 1e3, ZIP: 01234}\nconfig: {setup_timeout_seconds: *n}"
    )
    assert environments.runtime_env(tmp_path / "env.yaml", None, None) == {
        "env_vars": {"PORT": "8000", "V": "1.10", "ON": "no", "N": "1e3", "ZIP": "01234"},
        "config": {"setup_timeout_seconds": 1000},
    }


def test_an_included_file_may_begin_with_a_variable_and_declare_its_encoding(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTS", "parts")
    monkeypatch.delenv("ONLY_ON_NODES", raising=False)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.txt").write_bytes("# -*- coding: cp1252 -*-\n# für später\na\n".encode("cp1252"))
    (tmp_path / "r.txt").write_text("-r ${PARTS}/a.txt\n-c ${ONLY_ON_NODES}/pins.txt\n")
    assert spec.validate({"pip": tmp_path / "r.txt"})["pip"] == {
        "packages": ["a", "-c ${ONLY_ON_NODES}/pins.txt"]
    }
    (tmp_path / "parts/a.txt").write_bytes("a\n# für später\n".encode("cp1252"))
    with pytest.raises(ValueError, match="line 2, is not UTF-8"):
        spec.validate({"pip": tmp_path / "r.txt"})
