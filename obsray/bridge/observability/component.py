"""Every aggregator imports this, so the bridge itself is loaded only where it has work."""

from obsray.aggregator.component import Component, Context


def create(context: Context) -> Component | None:
    if not context.config.ingest_only:
        return None
    from obsray.bridge.receiver import Bridge

    return Bridge(context)
