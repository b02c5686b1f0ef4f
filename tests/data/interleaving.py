"""A file system in memory, whose users take turns in an order that a seed decides."""

import io
import posixpath
import random
import threading

import pyarrow as pa
import pyarrow.fs as pafs
from fsspec.implementations.memory import MemoryFileSystem


class Turns:
    """Runs functions on threads, one at a time. At each `step`, another may take over."""

    def __init__(self, seed, switching=None, most_steps=100_000):
        self._random = random.Random(seed)
        self._steps_left = most_steps
        self._switching = switching or self._random.choice([0.03, 0.1, 0.5])
        self._waiting = []
        self._mine = threading.local()

    def step(self, surely=False):
        self._steps_left -= 1
        assert self._steps_left > 0, "they never finish"
        if (
            hasattr(self._mine, "turn")
            and self._waiting
            and (surely or self._random.random() < self._switching)
        ):
            following = self._next()
            self._waiting.append(self._mine.turn)
            following.release()
            self._mine.turn.acquire()

    def _next(self):
        return self._waiting.pop(self._random.randrange(len(self._waiting)))

    def run(self, functions):
        """What each returned or raised."""
        results = [None] * len(functions)

        def take_part(number, turn):
            self._mine.turn = turn
            turn.acquire()
            try:
                results[number] = functions[number]()
            except Exception as error:
                results[number] = error
            if self._waiting:
                self._next().release()

        self._waiting = [threading.Semaphore(0) for _ in functions]
        threads = [threading.Thread(target=take_part, args=each) for each in enumerate(self._waiting)]
        for thread in threads:
            thread.start()
        self._next().release()
        for thread in threads:
            thread.join()
        return results


class _Upload(io.BytesIO):
    def __init__(self, done):
        super().__init__()
        self._done = done

    def close(self):
        if not self.closed:
            data = self.getvalue()
            super().close()
            self._done(data)


class Shared(pafs.FSSpecHandler):
    """A disk lists one folder in a step, and renames. A bucket lists all in one, and has no empty folders."""

    def __init__(self, turns, disk):
        super().__init__(MemoryFileSystem())
        self._step, self._disk = turns.step, disk
        self.files, self._made = {}, {"/"}

    def get_type_name(self):
        return "fsspec+file" if self._disk else "bucket"

    def _folders(self):
        return self._made if self._disk else {above for path in self.files for above in _above(path)}

    def _info(self, path):
        if path in self.files:
            return pafs.FileInfo(path, pafs.FileType.File, size=len(self.files[path]))
        return pafs.FileInfo(
            path, pafs.FileType.Directory if path in self._folders() else pafs.FileType.NotFound
        )

    def _children(self, folder):
        return sorted(path for path in {*self.files, *self._folders()} if posixpath.dirname(path) == folder)

    def _need(self, path, among):
        if path not in among:
            raise FileNotFoundError(path)

    def get_file_info(self, paths):
        self._step()
        return list(map(self._info, paths))

    def get_file_info_selector(self, selector):
        found, folders = [], [selector.base_dir]
        for folder in folders:
            if self._disk or folder == selector.base_dir:
                self._step()
            found += map(self._info, children := self._children(folder))
            folders += [path for path in children if selector.recursive and path not in self.files]
        return found

    def create_dir(self, path, recursive):
        self._step()
        self._made |= {path, *_above(path)}

    def delete_dir(self, path):
        self._step()
        self._need(path, self._folders())
        self.files = {name: data for name, data in self.files.items() if path not in _above(name)}
        self._made = {name for name in self._made if path not in (name, *_above(name))}

    def rmdir(self, path):
        self._step()
        self._need(path, self._made)
        if self._children(path):
            raise OSError(f"{path} is not empty")
        self._made.remove(path)

    def delete_file(self, path):
        self._step()
        self._need(path, self.files)
        del self.files[path]

    def move(self, source, target):
        self._step()
        self._need(source, self.files)
        self._need(posixpath.dirname(target), self._made)
        self.files[target] = self.files.pop(source)

    def open_input_stream(self, path):
        self._step()
        self._need(path, self.files)
        return pa.BufferReader(self.files[path])

    def open_output_stream(self, path, metadata):
        self._step()
        if self._disk:
            self._need(posixpath.dirname(path), self._made)
        return pa.PythonFile(_Upload(lambda data: self.files.update({path: data})), "w")


def _above(path):
    return [path.rsplit("/", up)[0] or "/" for up in range(1, path.count("/") + 1)]
