import functools
import http.server
import io
import os
import shutil
import stat
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest

from obsray.runtime.environments import packaging, spec
from obsray.runtime.environments.build import SetupFailed
from obsray.runtime.environments.builder import Builder
from obsray.runtime.environments.store import PackageStore
from tests.runtime.environments.packages import wheel


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def uploaded(kv, **env):
    return packaging.upload(spec.validate(env), kv)


def test_a_working_dir_arrives_without_what_is_ignored(tmp_path, kv, builder):
    names = [
        "main.py",
        "a.log",
        "keep.log",
        "data/big.bin",
        "sub/x.tmp",
        "sub/é y.py",
        "x.tmp",
        ".git/HEAD",
        "out/o",
    ]
    project = tree(
        tmp_path / "p",
        dict.fromkeys(names, "") | {".gitignore": "*.log\n!keep.log\nout/\n", "sub/.gitignore": "*.tmp"},
    )
    (project / "main.py").chmod(0o755)
    (project / "empty").mkdir()
    (project / "sub/loop").symlink_to(project)
    (project / "dangling").symlink_to("nowhere")
    (project / "linked.txt").symlink_to(tree(tmp_path / "elsewhere", {"t": "target"}) / "t")
    os.mkfifo(project / "pipe")
    os.utime(project / "x.tmp", (0, 0))
    launch = builder.acquire(uploaded(kv, working_dir=project, excludes=["/data"]), "job")
    assert listing(launch.cwd) == [
        ".gitignore",
        "keep.log",
        "linked.txt",
        "main.py",
        "sub/.gitignore",
        "sub/é y.py",
        "x.tmp",
    ]
    assert Path(launch.cwd, "linked.txt").read_text() == "target"
    assert Path(launch.cwd, "empty").is_dir()
    assert os.access(Path(launch.cwd, "main.py"), os.X_OK)
    assert launch.sys_path == [launch.cwd]


def test_a_package_is_named_by_its_content_and_sent_once(tmp_path, kv):
    first = uploaded(kv, working_dir=tree(tmp_path / "a", {"f": "1"}))
    before = dict(kv)
    assert uploaded(kv, working_dir=tree(tmp_path / "b", {"f": "1"})) == first
    assert kv == before
    assert uploaded(kv, working_dir=tree(tmp_path / "a", {"f": "2"})) != first


def test_modules_may_be_folders_files_or_wheels(tmp_path, kv, builder):
    tree(tmp_path, {"pack/__init__.py": "", "single.py": ""})
    modules = [tmp_path / "pack", tmp_path / "single.py", wheel(tmp_path, "wheeled", "1.0")]
    launch = builder.acquire(uploaded(kv, py_modules=modules), "job")
    assert [listing(folder)[-1] for folder in launch.sys_path] == [
        "pack/__init__.py",
        "single.py",
        "wheeled.py",
    ]
    assert launch.cwd is None


def test_a_package_of_several_chunks_is_checked_on_arrival(tmp_path, kv, builder):
    (tree(tmp_path / "p", {"f": ""}) / "f").write_bytes(content := os.urandom(5 << 20))
    env = uploaded(kv, working_dir=tmp_path / "p")
    chunk = next(key for key in kv if key.endswith(b"/1"))
    kv[chunk], whole = b"damaged", kv[chunk]
    with pytest.raises(SetupFailed, match="does not match its checksum"):
        builder.acquire(env, "job")
    kv[chunk] = whole
    assert Path(builder.acquire(env, "job").cwd, "f").read_bytes() == content


def test_a_folder_that_is_missing_or_too_large_is_refused_before_anything_is_sent(tmp_path, kv, monkeypatch):
    with pytest.raises(ValueError, match="does not exist"):
        uploaded(kv, working_dir=tmp_path / "absent")
    monkeypatch.setenv("OBSRAY_RUNTIME_ENV_PACKAGE_LIMIT", "1KiB")
    with pytest.raises(ValueError, match=r"more than 1,024 bytes.*`excludes`.*data/big \(2,000 bytes\)"):
        uploaded(kv, working_dir=tree(tmp_path / "p", {"a": "x", "data/big": "x" * 2000}))
    assert not kv


def zipped(name, content=b"x", mode=0o644):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        entry = zipfile.ZipInfo(name)
        entry.external_attr = mode << 16
        archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def tarred(name, kind=tarfile.REGTYPE):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        entry = tarfile.TarInfo(name)
        entry.type, entry.linkname = kind, "../.."
        archive.addfile(entry, io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda root: zipped("../../../escaped"), "lies outside its folder"),
        (lambda root: zipped(f"{root}/escaped"), "lies outside its folder"),
        (lambda root: tarred("a/../../../../escaped"), "lies outside its folder"),
        (lambda root: zipped("escaped", b"../..", stat.S_IFLNK), "is a link"),
        (lambda root: tarred("escaped", tarfile.SYMTYPE), "is a link"),
        (lambda root: tarred("escaped", tarfile.LNKTYPE), "is a link"),
        (lambda root: zipped("escaped", bytes(2 << 20)), "unpacks to more than 1,048,576 bytes"),
        (lambda root: zipped("escaped")[:-30], "not a readable zip or tar archive"),
        (lambda root: b"", "not a readable zip or tar archive"),
    ],
)
def test_an_archive_cannot_write_outside_its_folder_or_past_the_limit(
    tmp_path, kv, builder, monkeypatch, make, words
):
    monkeypatch.setenv("OBSRAY_RUNTIME_ENV_UNPACKED_LIMIT", "1MiB")
    PackageStore(kv).put("bad.zip", io.BytesIO(make(tmp_path)))
    with pytest.raises(SetupFailed, match=words):
        builder.acquire({"working_dir": "gcs://bad.zip"}, "job")
    assert not list(tmp_path.rglob("escaped"))


def test_an_archive_is_fetched_by_url_and_its_password_stays_out_of_errors(tmp_path, builder):
    tree(tmp_path / "repo-main", {"main.py": ""})
    shutil.make_archive(str(tmp_path / "served/code"), "gztar", tmp_path, "repo-main")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(tmp_path / "served"))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            base = f"http://me:hunter2@127.0.0.1:{server.server_port}"
            assert listing(builder.acquire({"working_dir": f"{base}/code.tar.gz"}, "job").cwd) == ["main.py"]
            with pytest.raises(SetupFailed, match="404") as caught:
                builder.acquire({"working_dir": f"{base}/absent.zip?signature=hunter2"}, "job")
        finally:
            server.shutdown()
    assert "hunter2" not in str(caught.value)
    assert listing(
        builder.acquire({"working_dir": (tmp_path / "served/code.tar.gz").as_uri()}, "job").cwd
    ) == ["main.py"]


def test_the_least_recently_used_folders_are_evicted_but_never_one_in_use(tmp_path, kv, builder, monkeypatch):
    monkeypatch.setenv("OBSRAY_RUNTIME_ENV_CACHE", "3500")
    envs = {name: uploaded(kv, working_dir=tree(tmp_path / name, {"f": name * 1000})) for name in "abcde"}
    another_process = Builder(tmp_path / "node", kv)
    folders = {"a": another_process.acquire(envs["a"], "job").cwd}
    for name in "bcbde":
        folders[name] = builder.acquire(envs[name], "job").cwd
        builder.release(envs[name])
        if name == "d":
            assert [name for name, folder in folders.items() if os.path.exists(folder)] == ["a", "b", "d"]
    assert [name for name, folder in folders.items() if os.path.exists(folder)] == ["a", "d", "e"]
    assert listing(builder.acquire(envs["c"], "job").cwd) == ["f"]
    another_process.release(envs["a"])


def test_a_package_stored_in_format_1_is_read(kv, builder):
    for line in Path(__file__).with_name("package-format-1.txt").read_text().splitlines():
        key, value = line.split()
        kv[key.encode()] = bytes.fromhex(value)
    assert (
        Path(builder.acquire({"working_dir": "gcs://old.zip"}, "job").cwd, "hello.txt").read_text() == "hello"
    )
