server:
  http_listen_port: 3200

distributor:
  # The default of 2,048 bytes would cut most tracebacks.
  max_attribute_bytes: 20000
  receivers:
    otlp:
      protocols:
        http:
          endpoint: 0.0.0.0:4318

live_store:
  wal:
    # A search misses spans that began longer than this before they arrived. The default is two minutes;
    # this is the 14 days for which Tempo keeps them.
    ingestion_time_range_slack: 336h

storage:
  trace:
    backend: local
    wal:
      path: /var/tempo/wal
    local:
      path: /var/tempo/blocks

overrides:
  defaults:
    ingestion:
      # A task outside any span is a trace of its own. Past this many at once, Tempo drops them silently.
      max_traces_per_user: 500000

usage_report:
  reporting_enabled: false
