# There is no batch processor: it acknowledges what it holds only in memory. A request is acknowledged once it
# is in a queue on disk, and a full queue refuses it, so obsray keeps it and tries again.
extensions:
  file_storage:
    directory: /var/lib/collector

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

exporters:
  otlp_http/prometheus:
    endpoint: http://prometheus:9090/api/v1/otlp
    # One consumer keeps the order, which Prometheus and Loki depend on.
    sending_queue: {storage: file_storage, num_consumers: 1, queue_size: 10000}
    retry_on_failure: {max_elapsed_time: 0}
  otlp_http/loki:
    endpoint: http://loki:3100/otlp
    sending_queue: {storage: file_storage, num_consumers: 1, queue_size: 2000}
    retry_on_failure: {max_elapsed_time: 0}
  otlp_http/tempo:
    endpoint: http://tempo:4318
    sending_queue: {storage: file_storage, num_consumers: 2, queue_size: 2000}
    retry_on_failure: {max_elapsed_time: 0}

service:
  extensions: [file_storage]
  pipelines:
    metrics:
      receivers: [otlp]
      exporters: [otlp_http/prometheus]
    logs:
      receivers: [otlp]
      exporters: [otlp_http/loki]
    traces:
      receivers: [otlp]
      exporters: [otlp_http/tempo]
