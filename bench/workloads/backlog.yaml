# Consumers start 2 GiB behind and read from disk while the writes go on.
name: backlog
partitionsPerTopic: 24
messageSize: 1024
producerRate: 50000
consumerBacklogSizeGB: 2
duration: 60s
