# Prometheus, Alertmanager and Grafana for one machine; with --profile cuda or --profile rocm, gpuwatchd too.
# Each uses the host's network and listens on loopback only, so a gpuwatchd under systemd is scraped just the same.
name: gpuwatchd

x-service: &service
  network_mode: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gpuwatchd: &gpuwatchd
  <<: *service
  pull_policy: build
  pid: host # To tell a job's processes from its own.
  cap_add: [SYSLOG]
  shm_size: 8gb
  stop_grace_period: 30s
  volumes:
    - /:/host:ro,rslave
    - ${GPUWATCHD_CONFIG:-../container/config.toml}:/etc/gpuwatchd/config.toml:ro
    - state:/var/lib/gpuwatchd
  healthcheck:
    # Any verdict will do: this asks whether the daemon answers.
    test: [CMD-SHELL, "gpuwatchd status --json | grep -q '\"health\"'"]
    interval: 1m
    start_period: 1m

services:
  cuda:
    <<: *gpuwatchd
    profiles: [cuda]
    image: gpuwatchd:cuda
    build:
      context: ../..
      dockerfile: deploy/container/Containerfile.cuda
      args: [BASE, PACKAGES]
    devices: ["/dev/kmsg:/dev/kmsg:r"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility]

  rocm:
    <<: *gpuwatchd
    profiles: [rocm]
    image: gpuwatchd:rocm
    build:
      context: ../..
      dockerfile: deploy/container/Containerfile.rocm
      args: [BASE, PACKAGES]
    devices: ["/dev/kmsg:/dev/kmsg:r", /dev/kfd, /dev/dri]
    security_opt: ["no-new-privileges:true", "seccomp=unconfined"]

  prometheus:
    <<: *service
    image: docker.io/prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: docker.io/prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address= # Its gossip would listen on every interface.
    volumes:
      - ../prometheus:/etc/alertmanager:ro
      - alertmanager:/alertmanager

  grafana:
    <<: *service
    image: docker.io/grafana/grafana:12.2.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin and put it in deploy/compose/.env}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      PROMETHEUS_URL: http://127.0.0.1:9090
    volumes:
      # Not provisioning/alerting: Prometheus evaluates the same alerts, and each would arrive twice.
      - ../../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../grafana/dashboards:/var/lib/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  state:
  prometheus:
  alertmanager:
  grafana:
