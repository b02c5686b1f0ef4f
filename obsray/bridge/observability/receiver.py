"""Every aggregator imports this, so the bridge itself is loaded only where it has work."""

from obsray.aggregator.ingest.service import Receiver, Service


def create(service: Service) -> Receiver | None:
    if not service.config.ingest_only:
        return None
    from obsray.bridge.receiver import Bridge

    return Bridge(service)
