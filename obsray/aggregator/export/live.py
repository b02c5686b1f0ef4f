"""Export while the cluster runs: in the aggregator for our own sinks, and in a side process for each other."""

from collections.abc import Callable
from typing import Any

from obsray.aggregator.export import resource, saved
from obsray.aggregator.export.delivery import Delivery
from obsray.aggregator.export.sinks import Sink
from obsray.aggregator.export.tracker import Tracker
from obsray.base import daemon
from obsray.base.daemon import DaemonConfig
from obsray.base.settings import SettingError
from obsray.history import sink_progress
from obsray.history.readers import sink_accounts
from obsray.history.store.snapshot import Snapshot


class Export:
    """Delivers to those of `sinks` that belong to this process, and keeps the accounts of all of them."""

    def __init__(
        self,
        config: DaemonConfig,
        sinks: list[Sink],
        snapshot: Callable[[], Snapshot],
        totals: Callable[[], bytes],
    ) -> None:
        self.sinks, self.delivery = sinks, Delivery(config.folder, snapshot)
        self._config, self._folder, self._snapshot, self._totals = config, config.folder, snapshot, totals
        self._not_here: list[Sink] = []
        if daemon.kind_of(config.role) != "exporter":
            saved.save_sinks(self._folder, sinks)
        for sink in sinks:
            if sink.role not in (None, config.role) or not self._start(sink):
                self._not_here.append(sink)

    def _start(self, sink: Sink) -> bool:
        # Progress is saved before a plug-in is loaded, so that the audit shows the sink even if that crashes.
        progress = sink_progress.resume(self._folder, sink.name, self._snapshot().manifest)
        tracker = Tracker(self._folder, sink, progress, keep=True)
        if how := self._config.last_failure:
            tracker.failed("process", "events", f"its process {how}", is_outage=True)
        try:
            self.delivery.add(sink, sink.create(), tracker.progress, self._metrics)
        except SettingError as error:
            tracker.failed("settings", "events", str(error), is_outage=True)
            return False
        return True

    def accounts(self) -> list[dict[str, Any]]:
        others = [sink_progress.load(self._folder, sink.name) for sink in self._not_here]
        return [*self.delivery.accounts(), *(sink_accounts.account(it, self._snapshot()) for it in others)]

    def finish(self, catch_up: Callable[[], object]) -> None:
        """Deliver the rest. That includes the events that tell how the other processes' deliveries ended."""

        def store_more() -> None:
            if any(sink.role for sink in self.sinks) and self._snapshot().manifest.ended:
                daemon.tell_supervisor(self._config, "done", self._config.role)
                daemon.wait_for_exporters(self._config)
            catch_up()

        self.delivery.finish(store_more=store_more)
        if any(row["metrics"] for row in self.delivery.accounts()):
            saved.save_metrics(self._folder, self._metrics())

    def conclude(self) -> list[str]:
        """Forget the credentials of the sinks that are owed nothing. Returns what the user should be told."""
        rows = self.accounts()
        owed = {row["name"] for row in rows if sink_accounts.amounts(row, "waiting")}
        saved.save_sinks(self._folder, [sink for sink in self.sinks if sink.name in owed])
        return [line for row in rows for line in _last_words(row, self._folder.history.name)]

    def _metrics(self) -> bytes:
        from obsray.aggregator.export.metric_batches import with_resource

        head = self._config.head
        return with_resource(self._totals(), resource.attributes(head.cluster_id, "aggregator", head.node_id))


def _last_words(row: dict[str, Any], cluster: str) -> list[str]:
    lines = []
    why = f" ({row['error']})" if row["error"] else ""
    if waiting := sink_accounts.amounts(row, "waiting"):
        lines.append(
            f"Still waiting for the sink {row['name']}: {waiting}{why or ' (it was too slow)'}. "
            f"Deliver them later with: obsray export --cluster {cluster}"
        )
    if rejected := sink_accounts.amounts(row, "rejected"):
        lines.append(
            f"The sink {row['name']} rejected {rejected}{why}. See: obsray audit --cluster {cluster}"
        )
    if expired := sink_accounts.amounts(row, "expired"):
        lines.append(f"The sink {row['name']} missed {expired}, which expired from the history first.")
    return lines
