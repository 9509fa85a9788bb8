package main

import (
	"context"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// Its admin client is a module of its own, which is not tested.
var franzCommands = commands{
	"version":  versionOf("github.com/twmb/franz-go"),
	"produce":  franzProduce,
	"consume":  franzConsume,
	"join":     franzJoin,
	"transact": franzTransact,
	"copy":     franzCopy,
}

func franzOptions(j *job, options ...kgo.Opt) []kgo.Opt {
	if j.Settings["isolation.level"] == "read_committed" {
		options = append(options, kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	}
	logger := kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil))
	return append(options, kgo.SeedBrokers(j.seeds()...), logger)
}

func franzClient(j *job, options ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(franzOptions(j, options...)...)
}

func franzProduce(j *job) (any, error) {
	codec := map[string]kgo.CompressionCodec{
		"none": kgo.NoCompression(), "gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(),
		"lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
	}[j.Codec]
	partitioner := kgo.RecordPartitioner(kgo.ManualPartitioner())
	client, err := franzClient(j, kgo.ProducerBatchCompression(codec), partitioner, kgo.AllowAutoTopicCreation())
	if err != nil {
		return nil, err
	}
	defer client.Close()
	for next := range j.records {
		record := &kgo.Record{Topic: j.Topic, Key: toBytes(next.Key), Value: toBytes(next.Value)}
		for _, header := range j.Headers {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: header[0], Value: []byte(header[1])})
		}
		client.Produce(context.Background(), record, func(written *kgo.Record, err error) {
			if err != nil {
				j.fail(err)
			} else {
				j.report("acked", fields{"offset": written.Offset})
			}
		})
	}
	return nil, client.Flush(context.Background())
}

func franzConsume(j *job) (any, error) {
	start := kgo.NewOffset().At(j.Offset)
	if j.Time != nil {
		start = kgo.NewOffset().AfterMilli(*j.Time)
	}
	return nil, franzPoll(j, kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{j.Topic: {0: start}}))
}

func franzJoin(j *job) (any, error) {
	options := []kgo.Opt{
		kgo.ConsumerGroup(j.Group), kgo.ConsumeTopics(j.Topic),
		kgo.AutoCommitInterval(200 * time.Millisecond), kgo.HeartbeatInterval(300 * time.Millisecond),
	}
	if j.Assignor == "range" {
		options = append(options, kgo.Balancers(kgo.RangeBalancer()))
	}
	return nil, franzPoll(j, options...)
}

func franzPoll(j *job, options ...kgo.Opt) error {
	client, err := franzClient(j, options...)
	if err != nil {
		return err
	}
	defer client.Close()
	for {
		fetches := client.PollFetches(j.running)
		if j.running.Err() != nil {
			return nil
		}
		if err := fetches.Err(); err != nil {
			return err
		}
		for _, record := range fetches.Records() {
			var headers [][2]string
			for _, header := range record.Headers {
				headers = append(headers, [2]string{header.Key, string(header.Value)})
			}
			j.reportRecord(record.Partition, record.Offset, record.Timestamp.UnixMilli(), record.Key, record.Value, headers)
		}
	}
}
