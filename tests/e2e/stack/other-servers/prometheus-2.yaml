global:
  evaluation_interval: 10s

rule_files: [ /etc/prometheus/alerts.yaml ]
