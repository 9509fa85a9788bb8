# Three brokers on one machine, for development. See docs/install.md.
# Programs on this machine connect to 127.0.0.1:9092, and other containers to broker-0:19092.
name: millrace

x-settings: &settings
  MILLRACE_LISTENERS: HOST://:9092,CONTAINERS://:19092
  MILLRACE_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT
  MILLRACE_PEER_LISTENER: 0.0.0.0:9093
  MILLRACE_CONTROLLER_QUORUM_VOTERS: 0@broker-0:9093,1@broker-1:9093,2@broker-2:9093
  MILLRACE_CLUSTER_SECRET: ${CLUSTER_SECRET:?run echo CLUSTER_SECRET=$$(openssl rand -hex 32) >.env}
  MILLRACE_DELETE_TOPIC_ENABLE: "true"
  # The brokers share the machine.
  MILLRACE_SHARDS: "1"
  MILLRACE_CPUS: none
  MILLRACE_MEMORY: 512MiB
  # For `docker compose exec broker-0 millrace ...`
  MILLRACE_BROKERS: 127.0.0.1:19092

x-broker: &broker
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt:
    - no-new-privileges:true
    - seccomp=tuning/seccomp.json
  ulimits:
    memlock: 67108864
    nofile: 65536
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, millrace, cluster, health]
    interval: 5s
    start_period: 30s

services:
  broker-0:
    <<: *broker
    environment:
      <<: *settings
      MILLRACE_BROKER_ID: "0"
      MILLRACE_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://broker-0:19092
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["data-0:/var/lib/millrace"]

  broker-1:
    <<: *broker
    environment:
      <<: *settings
      MILLRACE_BROKER_ID: "1"
      MILLRACE_ADVERTISED_LISTENERS: HOST://127.0.0.1:9093,CONTAINERS://broker-1:19092
    ports: ["127.0.0.1:9093:9092"]
    volumes: ["data-1:/var/lib/millrace"]

  broker-2:
    <<: *broker
    environment:
      <<: *settings
      MILLRACE_BROKER_ID: "2"
      MILLRACE_ADVERTISED_LISTENERS: HOST://127.0.0.1:9094,CONTAINERS://broker-2:19092
    ports: ["127.0.0.1:9094:9092"]
    volumes: ["data-2:/var/lib/millrace"]

volumes:
  data-0:
  data-1:
  data-2:
