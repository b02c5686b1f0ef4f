"""Which numbers of each writer have been taken. A duplicate is a comparison, a loss a subtraction."""

from collections.abc import Collection

import msgspec

from obsray.telemetry.records import Writer

_NAMED_TAILS = 100


class Account(msgspec.Struct, omit_defaults=True):
    writer: Writer
    next: int = 1
    sealed: bool = False
    unreachable: bool = False
    """Its node or its cluster has ended, and its journal was not read to the end."""


class Ledger(msgspec.Struct):
    accounts: dict[str, Account] = {}
    numbered: int = 0
    """Sequence numbers accounted for, of all writers and kinds of record."""
    lost: int = 0
    logs_cut: int = 0
    metric_updates: int = 0
    torn: int = 0
    """Writers that were read to the end, but whose end was damaged."""
    torn_writers: list[Writer] = []

    def take(self, writer: Writer, first: int, count: int) -> tuple[int, int]:
        """Enter `count` numbers from `first`. Returns how many are repeats, and how many were skipped."""
        account = self.accounts.get(writer.id)
        if account is None:
            account = self.accounts[writer.id] = Account(writer)
        if account.sealed:
            return count, 0
        repeats, lost = min(max(account.next - first, 0), count), max(first - account.next, 0)
        account.next += lost + count - repeats
        self.numbered += lost + count - repeats
        self.lost += lost
        return repeats, lost

    def seal(self, writer: Writer, uncertain: bool) -> bool:
        """Returns whether this is news."""
        account = self.accounts[writer.id]
        if account.sealed:
            return False
        account.sealed, account.unreachable = True, False
        if uncertain:
            self.torn += 1
            self.torn_writers = [*self.torn_writers, writer][:_NAMED_TAILS]
        return True

    def forget(self, node_id: str, present: Collection[str]) -> None:
        """Close the accounts of a node's sealed writers whose files are gone: they cannot repeat."""
        for key, account in list(self.accounts.items()):
            if account.sealed and account.writer.node_id == node_id and key not in present:
                del self.accounts[key]

    def give_up_on(self, node_id: str | None, sparing: Collection[str] = ()) -> list[Writer]:
        """Mark the unsealed writers of a node, or of all nodes, as having an unknown tail."""
        accounts = [
            account
            for key, account in self.accounts.items()
            if not (account.sealed or account.unreachable or key in sparing)
            and node_id in (None, account.writer.node_id)
        ]
        for account in accounts:
            account.unreachable = True
        return [account.writer for account in accounts]

    def unreachable(self) -> list[Writer]:
        return [account.writer for account in self.accounts.values() if account.unreachable]

    def unsealed(self) -> int:
        return self.torn + len(self.unreachable())
