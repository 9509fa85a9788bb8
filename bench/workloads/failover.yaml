# The default load through each way of losing a broker.
name: failover
partitionsPerTopic: 24
messageSize: 1024
producerRate: 20000
warmup: 2s
duration: 60s
faults:
  - kill-leader@5s
  - kill-follower@16s
  - kill-controller@27s
  - freeze-leader@38s
  - freeze-follower@49s
