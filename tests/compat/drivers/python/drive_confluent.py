"""Drives confluent-kafka, which is a current librdkafka."""

import threading
from contextlib import closing
from typing import Any

import confluent_kafka
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, NewTopic

from .jobs import Job, serve


def version(job: Job) -> str:
    return f"{confluent_kafka.__version__} (librdkafka {confluent_kafka.libversion()[0]})"


def produce(job: Job) -> None:
    settings = {"bootstrap.servers": job["brokers"], "compression.type": job["codec"], "enable.idempotence": True}
    producer, flushed = Producer(settings | job["settings"]), threading.Event()

    def delivered(error: Any, message: Any) -> None:
        if error:
            job.fail(error)
        else:
            job.report("acked", offset=message.offset())

    def call_back() -> None:
        while not flushed.is_set() or len(producer):
            producer.poll(0.1)

    callbacks = threading.Thread(target=call_back)
    callbacks.start()
    try:
        for key, value in job.records():
            producer.produce(job["topic"], value, key, partition=0, headers=job.headers(), on_delivery=delivered)
    finally:
        flushed.set()
        callbacks.join()


def poll(job: Job, consumer: Any) -> None:
    while not job.stopped.is_set():
        if (message := consumer.poll(0.1)) is None:
            continue
        if message.error():
            raise KafkaException(message.error())
        position = {"partition": message.partition(), "offset": message.offset(), "timestamp": message.timestamp()[1]}
        job.report_record(message.key(), message.value(), message.headers() or [], **position)


def consume(job: Job) -> None:
    # It insists on a group, though it does not join it.
    settings = {"bootstrap.servers": job["brokers"], "group.id": "unused", "enable.auto.commit": False}
    with closing(Consumer(settings)) as consumer:
        if "time" in job.fields:
            consumer.assign(consumer.offsets_for_times([TopicPartition(job["topic"], 0, job["time"])], 30))
        else:
            consumer.assign([TopicPartition(job["topic"], 0, job["offset"])])
        poll(job, consumer)


def join(job: Job) -> None:
    settings = {"bootstrap.servers": job["brokers"], "group.id": job["group"], "auto.offset.reset": "earliest"}
    # It does not wait for one commit before it sends the next, and its heartbeats queue behind them.
    settings |= {"auto.commit.interval.ms": 1000, "heartbeat.interval.ms": 300}
    with closing(Consumer(settings)) as consumer:
        consumer.subscribe([job["topic"]])
        poll(job, consumer)


def admin(job: Job) -> object:
    client, name = AdminClient({"bootstrap.servers": job["brokers"]}), job["name"]

    def result(futures: dict[object, Any]) -> Any:
        (future,) = futures.values()
        return future.result()

    match job["action"]:
        case "create":
            result(client.create_topics([NewTopic(name, 2)]))
        case "grow":
            result(client.create_partitions([NewPartitions(name, 3)]))
        case "set":
            entry = ConfigEntry("retention.ms", job["value"], incremental_operation=AlterConfigOpType.SET)
            result(client.incremental_alter_configs([ConfigResource("topic", name, incremental_configs=[entry])]))
        case "get":
            return result(client.describe_configs([ConfigResource("topic", name)]))["retention.ms"].value
        case "delete":
            result(client.delete_topics([name]))
        case "list-groups":
            return [group.group_id for group in client.list_consumer_groups().result().valid]
        case "describe-group":
            return len(result(client.describe_consumer_groups([name])).members)
        case "delete-group":
            result(client.delete_consumer_groups([name]))
    return None


serve(version, produce, consume, join, admin)
