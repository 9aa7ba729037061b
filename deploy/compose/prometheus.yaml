global:
  scrape_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: layaway-router
    static_configs: [{targets: ["router:8080"]}]
  - job_name: layaway-scorer
    static_configs: [{targets: ["scorer:8080"]}]
  - job_name: layaway-worker
    dns_sd_configs: [{names: [workers], type: A, port: 8080, refresh_interval: 10s}]
