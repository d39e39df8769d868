global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

# The engines' metrics are pushed by the Collector. `instance` is their service.instance.id.
otlp:
  translation_strategy: UnderscoreEscapingWithSuffixes
  promote_resource_attributes: [service.name, host.name]

storage:
  tsdb:
    retention: {time: 7d, size: 5GB}
    out_of_order_time_window: 1h  # as long as the Collector retries
  exemplars:
    max_exemplars: 200000

scrape_configs:
  - job_name: collector
    static_configs:
      - targets: ["collector:8888"]
