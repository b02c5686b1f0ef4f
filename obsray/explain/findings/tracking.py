"""Which of the detectors' results are new, and which findings are over. No I/O and no clock."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from obsray.explain.model import Finding

CLEARS_AFTER = 5 * 10**9
"""A problem that is missing for less than this, and then returns, is still the same finding."""


class Tracker:
    """The latest finding of each key. It starts from the recorded ones, and belongs to one thread.

    Each method returns the changes to record: an open finding has opened, and any other has closed.
    """

    def __init__(self, recorded: Iterable[Finding]) -> None:
        self.latest = {finding.key: finding for finding in recorded}
        self._seen_at: dict[str, int] = {}
        self._missed_at: dict[str, int] = {}
        self._worst = {finding.key: finding for finding in self.open()}
        """Of each open finding, the look that counted the most errors, or else the latest."""

    def open(self) -> list[Finding]:
        return [finding for finding in self.latest.values() if finding.open]

    def see(self, found: Iterable[Finding], now: int) -> list[Finding]:
        """Take what detectors found at some moment."""
        changes = []
        for finding in found:
            known = self.latest.get(finding.key)
            if known is not None and known.until is None:
                finding = replace(finding, id=known.id, since=known.since)
            elif known is not None and _is_same_spell(known, finding):
                continue
            else:
                finding = finding.as_successor_of(known)
                changes.append(replace(finding, until=None, ending=None))
            self.latest[finding.key], self._seen_at[finding.key] = finding, now
            self._missed_at.pop(finding.key, None)
            self._worst[finding.key] = max(finding, self._worst.get(finding.key, finding), key=_errors)
            if finding.until is not None:
                changes.append(self._close(finding, finding.until, finding.ending or "CLEARED"))
        return changes

    def end_jobs(self, ended: Mapping[str, int]) -> list[Finding]:
        """`ended` has the time at which each job ended."""
        over = [finding for finding in self.open() if finding.job_id in ended]
        return [self._close(finding, ended[finding.job_id or ""], "JOB_ENDED") for finding in over]

    def clear(self, now: int) -> list[Finding]:
        """Close what has not been seen lately. Call it only after every detector's results were taken."""
        changes = []
        for finding in self.open():
            seen_at = self._seen_at.get(finding.key)
            if (
                seen_at != now
                and now - (missed_at := self._missed_at.setdefault(finding.key, now)) >= CLEARS_AFTER
            ):
                changes.append(self._close(finding, seen_at or missed_at, "CLEARED"))
        return changes

    def _close(self, finding: Finding, until: int, ending: str) -> Finding:
        self._seen_at.pop(finding.key, None)
        self._missed_at.pop(finding.key, None)
        # The last look at a burst of errors sees only its tail.
        worst = self._worst.pop(finding.key, finding)
        finding = replace(finding, summary=worst.summary, evidence=worst.evidence)
        self.latest[finding.key] = replace(finding, until=max(until, finding.since), ending=ending)
        return self.latest[finding.key]


def _errors(finding: Finding) -> int:
    return int(finding.evidence.get("errors", 0))


def _is_same_spell(closed: Finding, found: Finding) -> bool:
    """A window goes on showing a problem for a while after its end."""
    return closed.ending == "JOB_ENDED" or (not found.open and found.since <= (closed.until or 0))
