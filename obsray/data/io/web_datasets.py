"""WebDataset: tar files in which neighbouring members with one name, up to its first dot, make a sample."""

import io
import json
import re
import tarfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from obsray.data import extras
from obsray.data.blocks import batches
from obsray.data.blocks.batches import Row
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.io import records
from obsray.data.io.encoders import Encoder
from obsray.data.io.files import Format, Part
from obsray.data.work.stages import Needed

_IMAGES = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", **dict.fromkeys(("ppm", "pgm", "pbm", "pnm"), "PPM")}
_TEXTS, _WHOLES = ("txt", "text"), ("cls", "cls2")
_NO_SAMPLE = re.compile(r"^__[^/]*__($|/)|(^|/)(\.[^/]*|[^/.]*)$")
"""The format's own notes, hidden files such as those that macOS adds, and names without an extension."""


def _ending(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _decoded(name: str, data: Any) -> Any:
    """Pickles stay bytes, since loading one runs its code."""
    ending = _ending(name)
    if not isinstance(data, bytes):
        return data
    if ending in _IMAGES:
        from PIL import Image

        return np.asarray(Image.open(io.BytesIO(data)))
    if ending == "npy":
        return np.load(io.BytesIO(data), allow_pickle=False)
    if ending == "json":
        return json.loads(data)
    if ending in _WHOLES:
        return int(data.decode("utf-8-sig"))
    return data.decode() if ending in _TEXTS else data


def _decoded_sample(sample: Row) -> Row:
    made = {}
    for name, data in sample.items():
        try:
            made[name] = data if name.startswith("__") else _decoded(name, data)
        except (ValueError, OSError, EOFError) as error:
            problem = "it is not an image" if "cannot identify image" in str(error) else error
            raise ReadError(
                f"{sample.get('__key__')}.{name}: {problem}. Set decoder=False to keep members as bytes."
            ) from None
    return made


def _through(codec: Any, default: Callable[[Row], Row], sample: Row) -> Row:
    """`codec` is true for the default, false for none, a function of a sample, or a list of those."""
    for one in codec if isinstance(codec, list) else [codec]:
        sample = one(sample) if callable(one) else default(sample) if one else sample
    return sample


@dataclass
class WebDataset(Format):
    """A row for each sample."""

    decoder: Any
    fileselect: Callable[[str], bool] | None
    filerename: Callable[[str], str] | None
    suffixes: Sequence[str] | None
    expand_json: bool
    name = "WebDataset"

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        library = extras.load("webdataset.tariterators", "webdataset")
        with part.file.open(self.compression) as stream:
            members = ({**member, "__url__": part.file.path} for member in self._members(stream))
            samples = library.group_by_keys(members, lcase=False, suffixes=self.suffixes)
            try:
                yield from records.in_tables(map(self._row, samples), chunk_bytes)
            except tarfile.TarError as error:
                raise ReadError(f"it is not a whole tar file: {error}") from None

    def _members(self, stream: pa.NativeFile) -> Iterator[dict[str, Any]]:
        """The library's own loop skips links, and takes a cut or a damaged header for the end of the file."""
        with tarfile.open(fileobj=stream, mode="r|*") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # It would remember every one.
                name = self.filerename(member.name) if self.filerename else member.name
                if (
                    _NO_SAMPLE.search(name)
                    or member.isdir()
                    or (self.fileselect and not self.fileselect(name))
                ):
                    continue
                if not member.isreg() or (content := tar.extractfile(member)) is None:
                    raise ReadError(
                        f"{member.name} is a link or a device. Pack it with tar --dereference --hard-dereference, "
                        "or leave it out with fileselect."
                    )
                yield {"fname": name, "data": content.read()}
            assert tar.fileobj is not None
            if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it is cut short")
            while rest := tar.fileobj.read(1 << 16):
                if rest.strip(b"\0"):
                    raise tarfile.ReadError(
                        f"it is damaged at byte {tar.offset:,}, or another file follows there"
                    )

    def _row(self, sample: Row) -> Row:
        sample = _through(self.decoder, _decoded_sample, sample)
        if self.expand_json and "json" in sample:
            fields = _decoded("json", sample["json"])
            if not isinstance(fields, dict) or fields.keys() & sample.keys():
                raise ReadError(f"expand_json needs an object with new names in {sample.get('__key__')}.json")
            sample |= fields
        return sample


def _as_list(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"JSON has no {type(value).__name__}")
    return value.tolist()


def _encoded(name: str, value: Any) -> Any:
    ending, buffer = _ending(name), io.BytesIO()
    if value is None or isinstance(value, bytes):
        return value
    if ending == "json":
        return json.dumps(value, default=_as_list).encode()
    if ending in _WHOLES:
        if not isinstance(value, int):
            raise TypeError("a class must be a whole number")
        return str(int(value)).encode()
    if ending == "npy":
        np.save(buffer, value, allow_pickle=False)
    elif ending in _IMAGES:
        from PIL import Image

        if not isinstance(value, np.ndarray):
            raise TypeError("an image must be an array, or bytes")
        Image.fromarray(value).save(buffer, _IMAGES[ending])
        if len(Image.open(buffer).getbands()) != (*value.shape, 1)[2]:
            raise ValueError(f"{_IMAGES[ending]} would drop one of its channels")
    return buffer.getvalue() or value


def _encoded_sample(sample: Row) -> Row:
    made = {}
    for name, value in sample.items():
        try:
            made[name] = value if name.startswith("__") else _encoded(name, value)
        except (TypeError, ValueError, OSError) as error:
            raise SchemaError(f"WebDataset cannot hold the column {name!r}: {error}") from None
    return made


class WebDatasetEncoder(Encoder):
    """Writes one tar file. A null is a member that the sample lacks."""

    name, extension = "WebDataset", "tar"
    has_types = False

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        super().__init__(stream, schema, options)
        library = extras.load("webdataset", "webdataset")
        self._writer = library.TarWriter(stream, encoder=False, keep_meta=True, format="PAX_FORMAT")
        self._encoder = options["encoder"]
        self._last_key: str | None = None

    def write(self, table: pa.Table) -> None:
        for row in batches.to_rows(table):
            sample = _through(self._encoder, _encoded_sample, row)
            sample.pop("__url__", None)
            key = self._next_key(sample.pop("__key__", None))
            members = {name: value for name, value in sample.items() if value is not None}
            for name, value in members.items():
                if not isinstance(value, bytes | str) or not re.fullmatch("[^/\0]+", name):
                    raise SchemaError(
                        f"WebDataset cannot hold the column {name!r} ({type(value).__name__}). Give it a name with "
                        "no slash that ends in .json, .npy, .png or .cls, or give an encoder."
                    )
            if not members:
                raise SchemaError(f"WebDataset cannot hold the sample {key!r}, which has only nulls")
            self._writer.write(
                {"__key__": key} | {n: v.encode() if isinstance(v, str) else v for n, v in members.items()}
            )

    def _next_key(self, given: Any) -> str:
        given = given.decode() if isinstance(given, bytes) else given
        key = uuid.uuid4().hex if given is None else str(given)
        if key == self._last_key or not re.fullmatch("(?!__)([^\0\n]*/)?[^\0/.]+", key):
            raise SchemaError(
                f"the __key__ {key!r} would not read back: it must differ from the one before it, have no dot "
                "or NUL, and not start with __"
            )
        self._last_key = key
        return key

    def close(self) -> None:
        self._writer.close()
        super().close()
