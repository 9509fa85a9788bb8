# Small appends to a thousand partitions, which must share their syncs.
name: many-partitions
topics: 10
partitionsPerTopic: 100
messageSize: 1024
producersPerTopic: 4
consumerPerSubscription: 4
producerRate: 20000
warmup: 5s
duration: 30s
faults:
  - kill-leader@15s
