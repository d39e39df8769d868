# docker compose up -d, then Grafana is at http://localhost:3000 and Jaeger at http://localhost:16686.
name: otel-llm-inference

x-server: &server
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-probe: &probe
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 1m

services:
  # Docker gives a new volume to root, and the Collector and Jaeger do not run as root.
  volume-owner:
    image: prom/prometheus:v3.16.0
    user: root
    network_mode: none
    entrypoint: [chown, "10001:10001", /var/lib/otelcol, /var/lib/jaeger]
    volumes:
      - collector:/var/lib/otelcol
      - jaeger:/var/lib/jaeger

  collector:
    <<: *server
    image: otel/opentelemetry-collector-contrib:0.165.0
    command:
      - --config=/etc/otelcol/single-host.yaml
      - --config=/etc/otelcol/${COLLECTOR_CONFIG:-single-host}.yaml
    ports:
      - ${OTLP_ADDRESS:-127.0.0.1}:4317:4317
      - ${OTLP_ADDRESS:-127.0.0.1}:4318:4318
    volumes:
      - ./collector-config:/etc/otelcol:ro
      - collector:/var/lib/otelcol
    depends_on:
      volume-owner: {condition: service_completed_successfully}
    healthcheck:
      <<: *probe
      # The image holds the Collector and nothing else. It can read a configuration from a URL, though, and the
      # health endpoint answers with an empty one while all is well.
      test: [CMD, /otelcol-contrib, validate, --config=/etc/otelcol/single-host.yaml, "--config=http://127.0.0.1:13133/"]

  prometheus:
    <<: *server
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
      - --web.enable-otlp-receiver
      # With a zero at each series' start, its first samples count and a restart is always seen as one.
      - --enable-feature=exemplar-storage,created-timestamp-zero-ingestion
      # Pushed series are never marked stale, so this is how long an engine that has gone stays on the charts.
      - --query.lookback-delta=30s
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./server-config/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  jaeger:
    <<: *server
    image: jaegertracing/jaeger:2.12.0
    command:
      - --config=/etc/jaeger/jaeger.yaml
    ports:
      - 127.0.0.1:16686:16686
    volumes:
      - ./server-config/jaeger:/etc/jaeger:ro
      - jaeger:/var/lib/jaeger
    depends_on:
      volume-owner: {condition: service_completed_successfully}
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]

  grafana:
    <<: *server
    image: grafana/grafana:13.2.3
    environment:
      # Whoever reaches the port may look. There is no account, so there is no password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kv-cache.json
      # No calls home. The image already holds both data source plugins.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./server-config/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./server-config/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  collector:
  prometheus:
  jaeger:
  grafana:
