apiVersion: 1
providers:
  - name: ce-gateway
    folder: ce-gateway
    type: file
    options:
      path: /etc/grafana/dashboards
