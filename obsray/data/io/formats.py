"""The formats that need no inference: lines of text, bytes, numpy arrays and images."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import building, columns as converting
from obsray.data.exceptions import ReadError
from obsray.data.io import decoding
from obsray.data.io.files import Format, Part
from obsray.data.work.stages import Needed


@dataclass
class Text(Format):
    """A row for each line of text."""

    encoding: str | None
    drop_empty_lines: bool
    name = "Text"
    bytes_per_row = 500

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.open(self.compression) as stream:
            yield pa.table({"text": pa.array([], pa.string())})
            for chunk in decoding.line_chunks(stream, self.encoding, chunk_bytes):
                lines = pa.array(chunk.splitlines(), pa.string())
                if self.drop_empty_lines:
                    lines = lines.filter(pc.not_equal(pc.utf8_trim_whitespace(lines), ""))
                yield pa.table({"text": lines})


class Binary(Format):
    name = "Binary"

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.open(self.compression) as stream:
            data = stream.read()
        yield pa.table({"bytes": pa.array([data], pa.binary() if len(data) < 1 << 30 else pa.large_binary())})


@dataclass
class Numpy(Format):
    """A row for each item of a `.npy` file's array."""

    allow_pickle: bool
    name = "Numpy"

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.open(self.compression) as stream:
            data = stream.read()
        if not data.startswith(b"\x93NUMPY"):
            raise ReadError("it is not an array in .npy format.")
        array = np.load(io.BytesIO(data), allow_pickle=self.allow_pickle)
        yield pa.table({"data": building.from_stored_array("data", np.atleast_1d(array))})


@dataclass
class Images(Format):
    """A row for each image, decoded."""

    size: tuple[int, int] | None
    mode: str | None
    name = "Images"

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        from PIL import Image, UnidentifiedImageError

        with part.file.open(self.compression) as stream:
            data = stream.read()
        try:
            image: Image.Image = Image.open(io.BytesIO(data))
        except (UnidentifiedImageError, Image.DecompressionBombError) as error:
            problem = "it is not an image" if isinstance(error, OSError) else str(error)
            raise ReadError(f"{problem}. Remove it, or set file_extensions.") from None
        if self.mode is not None:
            image = image.convert(self.mode)
        if self.size is not None:
            height, width = self.size
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        yield pa.table({"image": converting.from_numpy(np.asarray(image)[np.newaxis])})
