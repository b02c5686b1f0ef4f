auth_enabled: false

server:
  http_listen_port: 3100
  # Loki's parts pass a push on by gRPC, and it grows when resource attributes are copied to each line.
  grpc_server_max_recv_msg_size: 67108864
  grpc_server_max_send_msg_size: 67108864

common:
  instance_addr: 127.0.0.1
  path_prefix: /loki
  replication_factor: 1
  ring:
    kvstore:
      store: inmemory
  storage:
    filesystem:
      chunks_directory: /loki/chunks
      rules_directory: /loki/rules

schema_config:
  configs:
    - from: "2024-01-01"
      store: tsdb
      object_store: filesystem
      schema: v13
      index:
        prefix: index_
        period: 24h

limits_config:
  allow_structured_metadata: true
  # Room for a traceback, and for the bursts of a cluster that catches up.
  max_structured_metadata_size: 4MB
  max_structured_metadata_entries_count: 512
  ingestion_rate_mb: 64
  ingestion_burst_size_mb: 128
  per_stream_rate_limit: 64MB
  per_stream_rate_limit_burst: 128MB
  # A stream refuses what is over an hour behind its newest line. This gives older lines a stream for each hour.
  shard_streams:
    time_sharding_enabled: true
  # So a long backlog opens many streams at once.
  max_global_streams_per_user: 0
  retention_period: 360h
  reject_old_samples_max_age: 360h

querier:
  # By default, lines from over three hours ago cannot be found until they have been flushed.
  query_ingesters_within: 0s

compactor:
  working_directory: /loki/compactor
  retention_enabled: true
  delete_request_store: filesystem

analytics:
  reporting_enabled: false
