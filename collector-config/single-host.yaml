# Takes OTLP from the engines on one host, and passes all of it on: metrics to Prometheus, spans to Jaeger.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 512
  # No upper size: one export must reach Prometheus whole, since the dashboards show the latest export's requests.
  batch/metrics:
    timeout: 200ms
  batch/traces:
    timeout: 200ms
    send_batch_size: 512
    send_batch_max_size: 512

exporters:
  otlp_http/prometheus:
    endpoint: ${env:PROMETHEUS_OTLP_URL:-http://prometheus:9090/api/v1/otlp}
    retry_on_failure: &retry
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 1h
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 268435456
      num_consumers: 1  # Prometheus takes exemplars and start times only in order
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_OTLP_ADDRESS:-jaeger:4317}
    tls:
      insecure: true
    timeout: 30s
    retry_on_failure: *retry
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 268435456

extensions:
  file_storage:
    directory: /var/lib/otelcol
    compaction:
      directory: /var/lib/otelcol
      on_rebound: true
  health_check:
    endpoint: 0.0.0.0:13133
    response_body:
      healthy: "{}"  # docker-compose.yml's health check reads this as a configuration
      unhealthy: not ready

service:
  extensions: [file_storage, health_check]
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch/metrics]
      exporters: [otlp_http/prometheus]
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch/traces]
      exporters: [otlp_grpc/jaeger]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus: {host: 0.0.0.0, port: 8888}
