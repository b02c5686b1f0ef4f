"""Wheels and conda packages made on the spot, so that installing needs no network."""

import ensurepip
import hashlib
import io
import json
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path


def wheel(folder, name, version, requires=()):
    """A wheel with one module, which has a `__version__`."""
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    members = {
        f"{name}.py": f"__version__ = {version!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{member},,\n" for member in [*members, f"{info}/RECORD"])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in members.items():
            archive.writestr(member, text)
    return path


def offline(folder):
    """Lines of a requirements file that look nowhere but in `folder`."""
    return ["--no-index", f"--find-links {folder}"]


def _python(short):
    """Files of an installation of its own, as conda's is: this executable, and links to its library."""
    base, library = Path(sys.base_prefix), Path(sysconfig.get_path("stdlib"))
    skipped = ("site-packages", "__pycache__", "EXTERNALLY-MANAGED")
    return {
        "bin/python": Path(sys._base_executable).read_bytes(),
        **{f"lib/{path.name}": path for path in base.glob("lib/libpython*")},
        **{f"lib/python{short}/{path.name}": path for path in library.iterdir() if path.name not in skipped},
    }


def _described(name, content):
    if isinstance(content, Path):
        return {"_path": name, "path_type": "softlink", "size_in_bytes": 0}
    return {"_path": name, "path_type": "hardlink", "size_in_bytes": len(content)}


def conda_channel(folder):
    """A channel with `python`, `pip` and `greeter` 3.0."""
    short = f"{sys.version_info.major}.{sys.version_info.minor}"
    (pip_wheel,) = Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")
    contents = {
        ("python", f"{short}.0"): _python(short),
        ("pip", "1"): {f"lib/python{short}/site-packages/pip.pth": f"{pip_wheel}\n"},
        ("greeter", "3.0"): {f"lib/python{short}/site-packages/greeter.py": "__version__ = '3.0'\n"},
    }
    (folder / "noarch").mkdir(parents=True)
    listed = {}
    for (name, version), files in contents.items():
        index = {
            "name": name,
            "version": version,
            "build": "0",
            "build_number": 0,
            "depends": [],
            "subdir": "noarch",
        }
        paths = [_described(path, content) for path, content in files.items()]
        described = {
            "info/index.json": json.dumps(index),
            "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}),
        }
        path = folder / "noarch" / f"{name}-{version}-0.tar.bz2"
        with tarfile.open(path, "w:bz2", compresslevel=1) as archive:
            for member, content in (described | files).items():
                entry = tarfile.TarInfo(member)
                if isinstance(content, Path):
                    entry.type, entry.linkname, content = tarfile.SYMTYPE, str(content), b""
                content = content.encode() if isinstance(content, str) else content
                entry.size, entry.mode = len(content), 0o755
                archive.addfile(entry, io.BytesIO(content))
        data = path.read_bytes()
        listed[path.name] = {**index, "size": len(data), "md5": hashlib.md5(data).hexdigest()}
    (folder / "noarch/repodata.json").write_text(
        json.dumps({"info": {"subdir": "noarch"}, "packages": listed})
    )
    return folder.as_uri()
