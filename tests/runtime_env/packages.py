"""Wheels and conda packages made on the spot, so that installing needs no network."""

import ensurepip
import hashlib
import io
import json
import sys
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


def conda_channel(folder):
    """A channel with `greeter` 3.0, and a `python` that is a virtual environment of this interpreter."""
    short = f"{sys.version_info.major}.{sys.version_info.minor}"
    home = sys._base_executable.rpartition("/")[0]
    (pip_wheel,) = Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")
    contents = {
        ("python", f"{short}.0"): {"pyvenv.cfg": f"home = {home}\n", "bin/python": None},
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
        paths = [
            {"_path": path, "path_type": "hardlink" if text else "softlink", "size_in_bytes": len(text or "")}
            for path, text in files.items()
        ]
        described = {
            "info/index.json": json.dumps(index),
            "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}),
        }
        path = folder / "noarch" / f"{name}-{version}-0.tar.bz2"
        with tarfile.open(path, "w:bz2") as archive:
            for member, text in (described | files).items():
                entry = tarfile.TarInfo(member)
                if text is None:
                    entry.type, entry.linkname = tarfile.SYMTYPE, sys._base_executable
                entry.size = len(text or "")
                archive.addfile(entry, io.BytesIO((text or "").encode()))
        data = path.read_bytes()
        listed[path.name] = {**index, "size": len(data), "md5": hashlib.md5(data).hexdigest()}
    (folder / "noarch/repodata.json").write_text(
        json.dumps({"info": {"subdir": "noarch"}, "packages": listed})
    )
    return folder.as_uri()
