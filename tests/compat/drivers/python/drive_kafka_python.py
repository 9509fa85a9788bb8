"""Drives kafka-python."""

import logging
from contextlib import closing
from typing import Any

import kafka
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource

from .jobs import Job, serve


def version(job: Job) -> str:
    return str(kafka.__version__)


def produce(job: Job) -> None:
    codec = None if job["codec"] == "none" else job["codec"]
    settings = {"bootstrap_servers": job["brokers"].split(","), "compression_type": codec, "enable_idempotence": True}
    with closing(KafkaProducer(**settings)) as producer:
        for key, value in job.records():
            sent = producer.send(job["topic"], value, key, job.headers(), partition=0)
            sent.add_callback(lambda written: job.report("acked", offset=written.offset)).add_errback(job.fail)
        producer.flush()


def poll(job: Job, consumer: Any) -> None:
    while not job.stopped.is_set():
        # A rebalance that ends between two polls can leave it without heartbeats for good, so polls are long.
        for records in consumer.poll(3000).values():
            for record in records:
                position = {"partition": record.partition, "offset": record.offset, "timestamp": record.timestamp}
                job.report_record(record.key, record.value, record.headers, **position)


def consume(job: Job) -> None:
    with closing(KafkaConsumer(bootstrap_servers=job["brokers"].split(","))) as consumer:
        partition = TopicPartition(job["topic"], 0)
        consumer.assign([partition])
        if "time" in job.fields:
            consumer.seek(partition, consumer.offsets_for_times({partition: job["time"]})[partition].offset)
        else:
            consumer.seek(partition, job["offset"])
        poll(job, consumer)


def join(job: Job) -> None:
    settings = {"bootstrap_servers": job["brokers"].split(","), "group_id": job["group"]}
    settings |= {"auto_offset_reset": "earliest", "auto_commit_interval_ms": 200, "heartbeat_interval_ms": 300}
    with closing(KafkaConsumer(job["topic"], **settings)) as consumer:
        # Or it assigns nothing at first, and joins again.
        consumer.partitions_for_topic(job["topic"])
        poll(job, consumer)


def admin(job: Job) -> object:
    name = job["name"]
    with closing(KafkaAdminClient(bootstrap_servers=job["brokers"].split(","))) as client:
        match job["action"]:
            case "create":
                client.create_topics({name: {"num_partitions": 2}})
            case "grow":
                client.create_partitions({name: 3})
            case "set":
                client.alter_configs([ConfigResource("topic", name, {"retention.ms": job["value"]})])
            case "get":
                return client.describe_configs([ConfigResource("topic", name)])["topic"][name]["retention.ms"]["value"]
            case "delete":
                client.delete_topics([name])
            case "list-groups":
                return [group["group_id"] for group in client.list_groups()]
            case "describe-group":
                return len(client.describe_groups([name])[name]["members"])
            case "delete-group":
                client.delete_groups([name])
    return None


logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
serve(version, produce, consume, join, admin)
