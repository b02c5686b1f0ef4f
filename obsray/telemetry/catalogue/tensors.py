"""Metrics and settings of direct tensor transport."""

from obsray.base.settings import Setting, duration
from obsray.telemetry.catalogue.kinds import MetricSpec

TENSOR_TIMEOUT = Setting("TENSOR_TIMEOUT", "60s", duration, "How long one transfer of tensors may take.")

METRICS = (
    MetricSpec(
        "obsray_tensor_transfers_total",
        "counter",
        "",
        "Direct transfers of a value's tensors, by whether they were `ok` or `failed`.",
        ("transport", "outcome"),
    ),
    MetricSpec(
        "obsray_tensor_transferred_bytes_total",
        "counter",
        "By",
        "Bytes of tensors that were transferred directly.",
        ("transport",),
    ),
    MetricSpec(
        "obsray_tensor_held_bytes",
        "gauge",
        "By",
        "Bytes of tensors that actors hold until others read them.",
        ("transport",),
    ),
)
