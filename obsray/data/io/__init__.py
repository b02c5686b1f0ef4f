"""Sources and sinks: finding, reading and writing files."""
