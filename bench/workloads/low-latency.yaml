# Small keyed records at a gentle rate, where the latency is one sync and two hops.
name: low-latency
partitionsPerTopic: 6
messageSize: 100
keyDistributor: RANDOM_NANO
producerRate: 1000
linger: 0
warmup: 5s
duration: 30s
