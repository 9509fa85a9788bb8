package main

import (
	"context"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func franzTransact(j *job) (any, error) {
	timeout := kgo.TransactionTimeout(time.Duration(j.Timeout) * time.Millisecond)
	client, err := franzClient(j, kgo.TransactionalID(j.ID), timeout, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	for next := range j.steps {
		if err := franzStep(client, next); err != nil {
			j.report("step", fields{"error": err.Error()})
		} else {
			j.report("step", fields{})
		}
	}
	return nil, nil
}

func franzStep(client *kgo.Client, next message) error {
	ctx := context.Background()
	switch next.Step {
	case "init":
		_, _, err := client.ProducerID(ctx)
		return err
	case "begin":
		return client.BeginTransaction()
	case "write":
		return client.ProduceSync(ctx, &kgo.Record{Topic: next.Topic, Value: []byte(next.Value)}).FirstErr()
	default:
		return client.EndTransaction(ctx, next.Step == "commit")
	}
}

// It sends a transaction's offsets only when it commits.
func franzCopy(j *job) (any, error) {
	options := franzOptions(j, kgo.TransactionalID(j.ID), kgo.ConsumerGroup(j.Group), kgo.ConsumeTopics(j.Topic))
	session, err := kgo.NewGroupTransactSession(append(options, kgo.ProducerBatchCompression(kgo.NoCompression()))...)
	if err != nil {
		return nil, err
	}
	defer session.Close()
	if err := session.Begin(); err != nil {
		return nil, err
	}
	ctx := context.Background()
	for left := j.Count; left > 0; {
		fetches := session.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, err
		}
		var copies []*kgo.Record
		for _, record := range fetches.Records() {
			copies = append(copies, &kgo.Record{Topic: j.To, Key: record.Key, Value: record.Value})
		}
		if err := session.ProduceSync(ctx, copies...).FirstErr(); err != nil {
			return nil, err
		}
		left -= len(copies)
	}
	_, err = session.End(ctx, j.Step == "commit")
	return nil, err
}
