# One kill and one freeze, light enough for a shared two-core runner.
name: ci
partitionsPerTopic: 12
messageSize: 1024
producerRate: 5000
warmup: 1s
duration: 20s
faults:
  - kill-leader@3s
  - freeze-leader@11s
