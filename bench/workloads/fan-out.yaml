# Compressible records, each read four times.
name: fan-out
partitionsPerTopic: 24
messageSize: 1024
randomBytesRatio: 0.3
compression: zstd
linger: 5ms
subscriptionsPerTopic: 4
producerRate: 20000
warmup: 5s
duration: 30s
