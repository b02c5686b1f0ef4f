# A Collector, Prometheus, Loki, Tempo and Grafana for one machine. See docs/grafana.md.
#
#   docker compose -f docker-compose.observability.yml up -d
#   export OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318
#
# Grafana is then at http://127.0.0.1:3000. Nothing here asks for a password, so every port is on loopback.
name: obsray-observability

services:
  collector:
    image: ghcr.io/open-telemetry/opentelemetry-collector-releases/opentelemetry-collector-contrib:0.159.0
    command: ["--config=/etc/obsray/collector.yaml"]
    # A new volume belongs to root, and the image has no shell with which to hand it over.
    user: "0:0"
    cap_drop: [ALL]
    ports:
      - "127.0.0.1:4317:4317"
      - "127.0.0.1:4318:4318"
    volumes:
      - ./grafana/stack/collector.yaml:/etc/obsray/collector.yaml:ro
      - collector:/var/lib/collector
    depends_on: [prometheus, loki, tempo]
    restart: unless-stopped

  prometheus:
    image: quay.io/prometheus/prometheus:v3.14.0
    command:
      - --config.file=/etc/obsray/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=15d
      - --web.enable-otlp-receiver
      # The second gives each new series a zero at its start, so that rate() sees its first values.
      - --enable-feature=exemplar-storage,created-timestamp-zero-ingestion
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - ./grafana/stack/prometheus.yaml:/etc/obsray/prometheus.yaml:ro
      - ./grafana/stack/alerts.yaml:/etc/obsray/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  loki:
    image: grafana/loki:3.7.6
    command: ["-config.file=/etc/obsray/loki.yaml"]
    volumes:
      - ./grafana/stack/loki.yaml:/etc/obsray/loki.yaml:ro
      - loki:/loki
    restart: unless-stopped

  tempo:
    image: grafana/tempo:3.0.3
    command: ["-target=all", "-config.file=/etc/obsray/tempo.yaml"]
    volumes:
      - ./grafana/stack/tempo.yaml:/etc/obsray/tempo.yaml:ro
      - tempo:/var/tempo
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.1.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      # An editor may use Explore, where links to traces and logs open.
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/obsray/dashboards/overview.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    ports:
      - "127.0.0.1:3000:3000"
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/json:/etc/obsray/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus, loki, tempo]
    restart: unless-stopped

volumes:
  collector:
  prometheus:
  loki:
  tempo:
  grafana:
