"""Sampling a worker whose own sampler cannot, because C code has kept the GIL for over a second.

Python code cannot have run since, so one look at the stack holds for as long as the silence lasts. The signal that
asks `faulthandler` for it goes to the sampler's thread, and so interrupts nothing of the program's.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection

from obsray.base import consumption, system
from obsray.telemetry import recorder
from obsray.telemetry.profiling import frames, stillness
from obsray.telemetry.profiling.samples import Place, Samples
from obsray.telemetry.records import Frame, UsageRecord
from obsray.wire.call_progress import CallProgress
from obsray.wire.messages.leases import STACK_SIGNAL

_SILENCE_SECONDS = 0.5
_ANSWER_SECONDS = 1.0
_TRIES_FOR_GIL = 10
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class _Silence:
    """One overdue sample."""

    def __init__(self, due: float, switches: int) -> None:
        self.due = self.sampled_until = due
        self.switches = switches
        self.stack: list[Frame] | None = None
        self.main_switches, self.main_ran_at = 0, due


class SilentWorkers:
    """The workers whose samples are overdue. It belongs to the thread that reads usage."""

    def __init__(self) -> None:
        self._silences: dict[int, _Silence] = {}
        self._looked_at: dict[int, float] = {}

    def keep_only(self, pids: Collection[int]) -> None:
        self._silences = {pid: silence for pid, silence in self._silences.items() if pid in pids}
        self._looked_at = {pid: at for pid, at in self._looked_at.items() if pid in pids}

    def look(self, row: UsageRecord, progress: CallProgress, stack_fd: int, cpu: float) -> None:
        """`cpu` is what the process has used since the last look."""
        (thread, due), now = progress.expected_sample, time.monotonic()
        since_last_look, self._looked_at[row.pid] = now - self._looked_at.get(row.pid, due), now
        if not due or now - due < _SILENCE_SECONDS or not row.running:
            return
        switches = consumption.times_scheduled(row.pid, thread)
        if (silence := self._silences.get(row.pid)) is None or silence.due != due:
            silence = self._silences[row.pid] = _Silence(due, switches)
        # A sampler that is ready, and has hardly run, may only lack a CPU. The program's frames are then changing.
        lacks_gil = consumption.state(row.pid, thread) == "S" or switches > silence.switches + _TRIES_FOR_GIL
        if silence.stack is None and lacks_gil:
            silence.stack = _main_stack(row.pid, thread, stack_fd)
        if not silence.stack:
            return
        if progress.expected_sample != (thread, due) or not any(
            frame.origin in (frames.USER, frames.PACKAGE) for frame in silence.stack
        ):
            return
        seconds, silence.sampled_until, progress.sampled_until = now - silence.sampled_until, now, now
        cpu *= max(seconds / since_last_look, 1.0)  # A silence may have begun before the last look.
        samples, cpu = Samples(recorder.append, time.time_ns), min(cpu, seconds)
        place = Place(
            samples.define(silence.stack), "MainThread", row.task_id, row.attempt,
            progress.last_label if row.task_id else row.label, row.actor_id, row.job_id, row.worker_id,
        )  # fmt: skip
        rest = (seconds - cpu, 0.0) if consumption.is_running(row.pid, row.pid) else (0.0, seconds - cpu)
        samples.add(place, cpu, *rest, time.time())
        if (switches := consumption.times_scheduled(row.pid, row.pid)) != silence.main_switches or not rest[
            1
        ]:
            silence.main_switches, silence.main_ran_at = switches, now
        if (still := now - silence.main_ran_at) >= stillness.WORTH_TELLING and not stillness.is_asleep(
            row.pid, row.pid, ()
        ):
            samples.stuck[place] = round(still, 1)
        samples.flush()


def _main_stack(pid: int, thread: int, stack_fd: int) -> list[Frame]:
    with contextlib.suppress(OSError), open(system.path_of_descriptor(stack_fd, pid), "rb") as file:
        file.seek(0, os.SEEK_END)
        consumption.signal_thread(pid, thread, STACK_SIGNAL)
        text, deadline = b"", time.monotonic() + _ANSWER_SECONDS
        # The main thread comes last, and ends with the code that started the process.
        while not text.endswith((b" in <module>\n", b" in _run_module_as_main\n", b"  ...\n")):
            if time.monotonic() > deadline:
                return []
            time.sleep(0.01)
            text += file.read()
        oldest_thread = text.decode(errors="replace").rpartition("\n\n")[2]
        # It writes only ASCII, and does not give a function's first line.
        raw = [
            (_unescaped(name), _unescaped(path), int(line), 0)
            for path, line, name in _FRAME.findall(oldest_thread)
        ]
        return frames.from_program_start(frames.stored(raw))
    return []


def _unescaped(text: str) -> str:
    return re.sub(
        r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})", lambda found: chr(int(found[1][1:], 16)), text
    )
