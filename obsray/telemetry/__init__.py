"""The writing side of telemetry: the catalogue, journals, trace context and bridges."""
