apiVersion: 1
providers:
  - name: llm-inference
    type: file
    options:
      path: /etc/grafana/dashboards
