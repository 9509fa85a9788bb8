package main

import (
	"fmt"
	"log"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"
)

var saramaCommands = commands{
	"version": versionOf("github.com/IBM/sarama"),
	"produce": saramaProduce,
	"consume": saramaConsume,
	"join":    saramaJoin,
	"admin":   saramaAdmin,
}

func init() {
	sarama.Logger = log.New(os.Stderr, "", log.Lmicroseconds)
}

func encoder(text *string) sarama.Encoder {
	if text == nil {
		return nil
	}
	return sarama.StringEncoder(*text)
}

func saramaProduce(j *job) (any, error) {
	config := sarama.NewConfig()
	config.Producer.Idempotent, config.Producer.RequiredAcks, config.Net.MaxOpenRequests = true, sarama.WaitForAll, 1
	// The default of 3 does not outlast an election.
	config.Producer.Retry.Max = 600
	config.Producer.Return.Successes, config.Producer.Partitioner = true, sarama.NewManualPartitioner
	if err := config.Producer.Compression.UnmarshalText([]byte(j.Codec)); err != nil {
		return nil, err
	}
	producer, err := sarama.NewAsyncProducer(j.seeds(), config)
	if err != nil {
		return nil, err
	}
	var pending sync.WaitGroup
	go func() {
		for written := range producer.Successes() {
			j.report("acked", fields{"offset": written.Offset})
			pending.Done()
		}
	}()
	go func() {
		for err := range producer.Errors() {
			j.fail(err)
			pending.Done()
		}
	}()
	for next := range j.records {
		record := &sarama.ProducerMessage{Topic: j.Topic, Key: encoder(next.Key), Value: encoder(next.Value)}
		for _, header := range j.Headers {
			record.Headers = append(record.Headers, sarama.RecordHeader{Key: []byte(header[0]), Value: []byte(header[1])})
		}
		pending.Add(1)
		producer.Input() <- record
	}
	// Closing would fail the records that are being retried.
	pending.Wait()
	producer.AsyncClose()
	return nil, nil
}

func (j *job) reportSarama(record *sarama.ConsumerMessage) {
	var headers [][2]string
	for _, header := range record.Headers {
		headers = append(headers, [2]string{string(header.Key), string(header.Value)})
	}
	j.reportRecord(record.Partition, record.Offset, record.Timestamp.UnixMilli(), record.Key, record.Value, headers)
}

func saramaConsume(j *job) (any, error) {
	client, err := sarama.NewClient(j.seeds(), sarama.NewConfig())
	if err != nil {
		return nil, err
	}
	defer client.Close()
	if j.Time != nil {
		if j.Offset, err = client.GetOffset(j.Topic, 0, *j.Time); err != nil {
			return nil, err
		}
	}
	consumer, err := sarama.NewConsumerFromClient(client)
	if err != nil {
		return nil, err
	}
	partition, err := consumer.ConsumePartition(j.Topic, 0, j.Offset)
	if err != nil {
		return nil, err
	}
	go func() {
		<-j.running.Done()
		partition.AsyncClose()
	}()
	for record := range partition.Messages() {
		j.reportSarama(record)
	}
	return nil, nil
}

type member struct{ *job }

func (m member) Setup(sarama.ConsumerGroupSession) error {
	return nil
}

func (m member) Cleanup(sarama.ConsumerGroupSession) error {
	return nil
}

func (m member) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for record := range claim.Messages() {
		m.reportSarama(record)
		session.MarkMessage(record, "")
	}
	return nil
}

func saramaJoin(j *job) (any, error) {
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial, config.Consumer.Offsets.AutoCommit.Interval = sarama.OffsetOldest, 200*time.Millisecond
	config.Consumer.Group.Heartbeat.Interval = 300 * time.Millisecond
	group, err := sarama.NewConsumerGroup(j.seeds(), j.Group, config)
	if err != nil {
		return nil, err
	}
	defer group.Close()
	for j.running.Err() == nil {
		if err := group.Consume(j.running, []string{j.Topic}, member{j}); err != nil && j.running.Err() == nil {
			// It leaves it to its caller to outlast an election.
			sarama.Logger.Println(err)
			time.Sleep(200 * time.Millisecond)
		}
	}
	return nil, nil
}

func saramaAdmin(j *job) (any, error) {
	config := sarama.NewConfig()
	// As the other clients have it. Its own 3 s is too short for a busy machine.
	config.Admin.Timeout = 30 * time.Second
	admin, err := sarama.NewClusterAdmin(j.seeds(), config)
	if err != nil {
		return nil, err
	}
	defer admin.Close()
	switch j.Action {
	case "create":
		return nil, admin.CreateTopic(j.Name, &sarama.TopicDetail{NumPartitions: 2, ReplicationFactor: 3}, false)
	case "grow":
		return nil, admin.CreatePartitions(j.Name, 3, nil, false)
	case "set":
		entry := sarama.IncrementalAlterConfigsEntry{Operation: sarama.IncrementalAlterConfigsOperationSet, Value: &j.Value}
		entries := map[string]sarama.IncrementalAlterConfigsEntry{"retention.ms": entry}
		return nil, admin.IncrementalAlterConfig(sarama.TopicResource, j.Name, entries, false)
	case "get":
		resource := sarama.ConfigResource{Type: sarama.TopicResource, Name: j.Name, ConfigNames: []string{"retention.ms"}}
		entries, err := admin.DescribeConfig(resource)
		if len(entries) != 1 {
			return entries, err
		}
		return entries[0].Value, err
	case "delete":
		return nil, admin.DeleteTopic(j.Name)
	case "list-groups":
		groups, err := admin.ListConsumerGroups()
		return slices.Collect(maps.Keys(groups)), err
	case "describe-group":
		groups, err := admin.DescribeConsumerGroups([]string{j.Name})
		if len(groups) != 1 {
			return groups, err
		}
		return len(groups[0].Members), err
	case "delete-group":
		return nil, admin.DeleteConsumerGroup(j.Name)
	}
	return nil, fmt.Errorf("there is no action %q", j.Action)
}
