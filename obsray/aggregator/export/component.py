"""Export inside the aggregator."""

from typing import Any

from obsray.aggregator.component import Component, Context
from obsray.aggregator.export import sinks
from obsray.aggregator.export.interface import Batch, Exporter, Unavailable
from obsray.aggregator.export.sinks import Sink
from obsray.base.settings import SettingError
from obsray.history import sink_progress
from obsray.history.readers import sink_accounts


class _Unusable(Exporter):
    """Stands in for a sink whose settings are wrong, so that the audit shows why its events wait."""

    def __init__(self, why: str) -> None:
        self._why = why

    def export(self, batch: Batch) -> None:
        raise Unavailable(self._why)


class Export(Component):
    def __init__(self, context: Context, configured: list[Sink]) -> None:
        from obsray.aggregator.export import delivery, saved

        self._context = context
        self._sinks = configured
        self._delivery = delivery.Delivery(context.folder, context.snapshot)
        saved.save_sinks(context.folder, configured)
        for sink in configured:
            try:
                exporter = sink.create()
            except SettingError as error:
                exporter = _Unusable(str(error))
            self._delivery.add(sink, exporter, sink_progress.load(context.folder, sink.name), self._metrics)

    def committed(self) -> None:
        self._delivery.wake()

    def tick(self) -> None:
        self._delivery.report()

    def accounts(self) -> list[dict[str, Any]]:
        return self._delivery.accounts()

    def close(self) -> str | None:
        from obsray.aggregator.export import saved

        folder = self._context.folder
        self._delivery.finish(store_more=self._context.catch_up)
        rows = self.accounts()
        owed = {row["name"] for row in rows if sink_accounts.amounts(row, "waiting")}
        saved.save_sinks(folder, [sink for sink in self._sinks if sink.name in owed])
        if any(row["metrics"] for row in rows) and (totals := self._metrics()):
            saved.save_metrics(folder, totals)
        return "\n".join(line for row in rows for line in _last_words(row, folder.history.name)) or None

    def _metrics(self) -> bytes | None:
        source: Any = self._context.components.get("metrics")
        totals: bytes | None = source.otlp() if source is not None else None
        return totals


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


def create(context: Context) -> Component | None:
    configured = sinks.configured()
    return Export(context, configured) if configured else None
