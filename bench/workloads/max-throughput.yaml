# As much as the brokers can store while the consumers keep up.
name: max-throughput
partitionsPerTopic: 24
messageSize: 1024
producerRate: max
warmup: 5s
duration: 30s
