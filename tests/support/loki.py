"""What Loki 3.7 keeps of OTLP log records under a given configuration. It stands in for the real server.

The rules and defaults are those of Loki's validator, its OTLP translation and its sharding of streams by time.
"""

import json
import re
import time

HOUR = 3600 * 10**9
_ADDED = ("observed_timestamp", "severity_number", "severity_text", "scope_name", "detected_level")
_STREAM_LABELS = ("service.name", "service.instance.id")


class RequestRefused(Exception):
    pass


def _size(text):
    return int(text[:-2]) * {"KB": 1 << 10, "MB": 1 << 20}[text[-2:]]


def _flattened(values, prefix=""):
    for key, value in values.items():
        name = re.sub(r"[^A-Za-z0-9]", "_", prefix + key)
        if not name.strip("_"):
            raise RequestRefused(f"the name {key!r} is empty once normalised")
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}_")
        else:
            yield name, value if isinstance(value, str) else json.dumps(value)


class Loki:
    def __init__(self, config):
        self.limits = config.get("limits_config", {})
        self.lines = []
        """The metadata of each line that was kept."""
        self.discarded = []
        """Why each other one was not."""
        self._newest = {}

    def push(self, items):
        for item in items:
            resource = {key: value for key, value in item.resource.items() if key not in _STREAM_LABELS}
            ids = [name for name in ("trace_id", "span_id") if getattr(item, name)]
            metadata = [
                *_flattened(resource),
                *_flattened(item.attributes),
                *((n, "") for n in (*_ADDED, *ids)),
            ]
            if why := self._objection(item, metadata):
                self.discarded.append(why)
            else:
                self.lines.append(dict(metadata))

    def _objection(self, item, metadata):
        limits, at, now = self.limits, item.time_unix_nano, time.time_ns()
        if now - at > int(limits.get("reject_old_samples_max_age", "168h")[:-1]) * HOUR:
            return "too old"
        if len(metadata) > limits.get("max_structured_metadata_entries_count", 128):
            return "too many attributes"
        size = sum(len(name) + len(value.encode()) for name, value in metadata)
        if size > _size(limits.get("max_structured_metadata_size", "64KB")):
            return "attributes too large"
        sharded = limits.get("shard_streams", {}).get("time_sharding_enabled") and now - at > HOUR * 2 // 3
        stream = (*map(item.resource.get, _STREAM_LABELS), at // HOUR if sharded else None)
        self._newest[stream] = max(at, self._newest.get(stream, 0))
        return "too far behind" if at < self._newest[stream] - HOUR else None
