# For the three brokers of `millrace cluster`. Give each cluster a job of its own, with a name that starts "millrace".
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: millrace
    static_configs:
      - targets: ["127.0.0.1:9164", "127.0.0.1:9165", "127.0.0.1:9166"]
