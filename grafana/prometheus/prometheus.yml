global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ce-gateway
    static_configs:
      # One for each process: the address in its [admin] section.
      - targets: ["127.0.0.1:8936"]
