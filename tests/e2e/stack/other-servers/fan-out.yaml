# Laid over a Collector's files: the same metrics go to the relay too.
exporters:
  otlp_http/relay:
    endpoint: http://relay:9090/api/v1/otlp
    sending_queue: {num_consumers: 1}

service:
  pipelines:
    metrics:
      exporters: [otlp_http/prometheus, otlp_http/relay]
