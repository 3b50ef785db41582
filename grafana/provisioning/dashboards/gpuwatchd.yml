apiVersion: 1

providers:
  - name: gpuwatchd
    folder: gpuwatchd
    type: file
    options:
      path: /var/lib/grafana/dashboards
