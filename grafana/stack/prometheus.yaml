# Metrics arrive by OTLP from the Collector. Scraping obsray as well would count everything twice.
global:
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

storage:
  tsdb:
    # For what the Collector held while Prometheus was down.
    out_of_order_time_window: 15d
