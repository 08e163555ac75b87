# A gateway with Prometheus and Grafana:
#
#   CONFIG=edge GRAFANA_PASSWORD=... docker compose up --build
#
# All three use the host's network. The files in config/ therefore work unchanged, an app on
# 127.0.0.1 is in reach, and nothing is public until a `listen` setting says so.
name: ce-gateway

services:
  gateway:
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.13-slim}
    command: [run, --config, "/etc/ce-gateway/${CONFIG:-sidecar}.toml"]
    environment:
      CE_GATEWAY_LOG__FORMAT: json
    network_mode: host
    volumes:
      - ./config:/etc/ce-gateway:ro
      - gateway:/data
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than shutdown_timeout, so that the drain can finish.
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    network_mode: host
    volumes:
      - ./grafana/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.2.3
    # Grafana takes an empty password as "admin". Compose could demand one, but would for `down` too.
    entrypoint:
      - sh
      - -c
      - ': "$${GF_SECURITY_ADMIN_PASSWORD:?set GRAFANA_PASSWORD, for the user admin}"; exec /run.sh'
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-}
      # Left to itself, Grafana calls outside servers for each of these.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    network_mode: host
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  gateway:
  prometheus:
  grafana:
