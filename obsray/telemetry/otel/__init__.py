"""OpenTelemetry's API, implemented on the journal.

The SDK takes over 100 ms to import in each worker and over 100 µs for each span, and keeps what it has not
exported in memory, where a SIGKILL takes it.
"""
