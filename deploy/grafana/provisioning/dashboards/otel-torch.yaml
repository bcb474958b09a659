apiVersion: 1
providers:
  - name: otel-torch
    type: file
    options:
      path: /var/lib/grafana/dashboards
