# A Prometheus 3 that turns OTLP into remote write. Like a Collector's exporter, it puts no zero at a series' start.
otlp:
  translation_strategy: UnderscoreEscapingWithSuffixes
  promote_resource_attributes: [service.name, host.name]

remote_write:
  - url: http://prometheus-2:9090/api/v1/write
    queue_config: &promptly {batch_send_deadline: 1s, max_shards: 1}
  - url: http://victoria-metrics:8428/api/v1/write
    queue_config: *promptly
