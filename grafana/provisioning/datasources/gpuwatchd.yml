apiVersion: 1

datasources:
  - name: Prometheus (gpuwatchd)
    uid: gpuwatchd-prometheus # The rules in ../alerting name it.
    type: prometheus
    access: proxy
    url: ${PROMETHEUS_URL}
    jsonData:
      httpMethod: POST
      timeInterval: 30s # Prometheus's scrape_interval.
