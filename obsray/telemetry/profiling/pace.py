"""When to take the next sample, and when to write. No I/O and no clock."""

from collections.abc import Collection

from obsray.telemetry.profiling.samples import Place

SHORTEST, USUAL = 0.01, 0.05
"""Seconds between samples: for work that has just begun, and for work that has been seen for a while."""

_SAMPLES_A_LABEL = 500
_LONGEST_WAITING, _LONGEST_IDLE = 0.5, 2.0
_CPU_SHARE = 0.01
_PROMPT_SAMPLES = 200
_LONG_GIL_WAIT = 0.1
_REMEMBERED_LABELS = 1000
_FLUSH_BUSY, _FLUSH_ENDED, _FLUSH_UNCHANGED = 0.5, 0.1, 10.0


class Pace:
    """What recent samples have shown, as far as it bears on the next. It belongs to the sampler's thread."""

    def __init__(self) -> None:
        self.interval = SHORTEST
        """Until the next sample, unless a call begins first."""
        self.working_interval = SHORTEST
        """What it is once a call has begun."""
        self.calls_are_short = False
        self._prompt_samples = 0
        self._cost = self._turnover = self._early = 0.0
        """Recent averages: CPU time a sample, how often a call had begun, how often the GIL came unforced."""
        self._seen: dict[str | None, float] = {}
        self._places: set[Place] = set()
        self._unchanged = self._unwritten = 0.0

    @property
    def wants_prompt(self) -> bool:
        """Whether the program lets go of the GIL so often that an ordinary capture would be misled."""
        return self._prompt_samples > 0

    @property
    def is_still(self) -> bool:
        """Whether the last sample showed nothing new."""
        return self._unchanged > 0

    @property
    def is_slow(self) -> bool:
        return self.interval > 2 * max(USUAL, self.working_interval)

    def sampled(
        self,
        places: Collection[Place],
        calls: int,
        used_cpu: bool,
        gil_wait: float,
        let_go_early: bool,
        cost: float,
    ) -> None:
        """`calls` have begun since the last sample. `cost` is the CPU time that this one took."""
        before, self._places = self._places, set(places)
        self._turnover += ((used_cpu and calls > 0) - self._turnover) / 4
        self._early += (let_go_early - self._early) / 4
        self.calls_are_short = self._turnover > 0.5
        if gil_wait > _LONG_GIL_WAIT or self._unchanged > _LONGEST_WAITING:
            self._prompt_samples = 0  # A prompt capture polls for as long as C code keeps the GIL.
        elif self.calls_are_short or self._early > 0.35:
            self._prompt_samples = _PROMPT_SAMPLES
        elif self._prompt_samples:
            self._prompt_samples -= 1
        self._cost += (min(cost, 4 * self._cost or cost) - self._cost) / 10
        self._unchanged = 0.0 if used_cpu or not self._places <= before else self._unchanged + self.interval
        self._unwritten += self.interval
        if len(self._seen) > _REMEMBERED_LABELS:
            self._seen.clear()
        for label in (labels := {place.label for place in places}):
            self._seen[label] = self._seen.get(label, 0.0) + self.interval
        newest = min((self._seen[label] for label in labels), default=0.0)
        if labels:
            self.working_interval = min(max(newest / _SAMPLES_A_LABEL, SHORTEST), USUAL)
        # Short calls have no profile of their own, so their label is worth more samples until it has enough.
        budget = _CPU_SHARE * (2 if self.wants_prompt and newest < _SAMPLES_A_LABEL * USUAL else 1)
        self.working_interval = max(self.working_interval, self._cost / budget)
        self._set_interval(bool(places) or used_cpu)

    def found_still(self) -> None:
        """In place of a sample: no thread has run since the last."""
        self._unchanged += self.interval
        self._unwritten += self.interval
        self._prompt_samples = 0
        self._set_interval(bool(self._places))

    def _set_interval(self, has_work: bool) -> None:
        if has_work:
            # The end of a call's wait is then known to a twentieth of its length.
            precision = 20 if any(place.label for place in self._places) else 5
            slow = min(self._unchanged / precision, _LONGEST_WAITING)
        else:
            slow = min(2 * self.interval, _LONGEST_IDLE)
        self.interval = max(self.working_interval, slow)

    def take_turn_to_write(self) -> bool:
        """A call's samples are written at once. A thread that only goes on waiting must not keep the cluster awake."""
        if not self._places:
            due = _FLUSH_ENDED
        elif any(place.task_id for place in self._places):
            due = _FLUSH_BUSY
        else:
            due = min(max(self._unchanged / 2, _FLUSH_BUSY), _FLUSH_UNCHANGED)
        if self._unwritten < due:
            return False
        self._unwritten = 0.0
        return True
