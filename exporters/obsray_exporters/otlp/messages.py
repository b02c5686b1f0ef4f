"""The generated classes of each signal, and what a successful reply can still say."""

from typing import Any

from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.profiles.v1development import profiles_service_pb2 as profiles
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from obsray.events.exporter import Refused

METHODS: dict[str, str] = {
    kind: f"/{service.full_name}/Export"
    for kind, module in {"logs": logs, "traces": traces, "metrics": metrics, "profiles": profiles}.items()
    for service in module.DESCRIPTOR.services_by_name.values()
}
REQUESTS: dict[str, Any] = {
    "logs": logs.ExportLogsServiceRequest,
    "traces": traces.ExportTraceServiceRequest,
    "metrics": metrics.ExportMetricsServiceRequest,
    "profiles": profiles.ExportProfilesServiceRequest,
}
RESPONSES: dict[str, Any] = {
    "logs": logs.ExportLogsServiceResponse,
    "traces": traces.ExportTraceServiceResponse,
    "metrics": metrics.ExportMetricsServiceResponse,
    "profiles": profiles.ExportProfilesServiceResponse,
}
_REJECTED = {
    "logs": "rejected_log_records",
    "traces": "rejected_spans",
    "metrics": "rejected_data_points",
    "profiles": "rejected_profiles",
}


def check_partial_success(kind: str, host: str, response: Any) -> None:
    partial = response.partial_success
    count = max(0, getattr(partial, _REJECTED[kind]))
    if count or partial.error_message:
        # A server counts profiles, and does not say which samples were in them.
        refused = None if count and kind == "profiles" else count
        raise Refused(f"{host}: {partial.error_message or 'no reason was given'}", refused)
