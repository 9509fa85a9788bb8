"""Drives confluent-kafka, which is a current librdkafka."""

import threading
from contextlib import closing, suppress
from typing import Any

import confluent_kafka
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, NewTopic

from .jobs import Job, serve


def version(job: Job) -> str:
    return f"{confluent_kafka.__version__} (librdkafka {confluent_kafka.libversion()[0]})"


def configured(job: Job, settings: dict[str, object]) -> dict[str, object]:
    return {"bootstrap.servers": job["brokers"], **settings, **job["settings"]}


def produce(job: Job) -> None:
    settings = {"compression.type": job["codec"], "enable.idempotence": True}
    producer, flushed = Producer(configured(job, settings)), threading.Event()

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
    settings = configured(job, {"group.id": "unused", "enable.auto.commit": False})
    with closing(Consumer(settings)) as consumer:
        if "time" in job.fields:
            consumer.assign(consumer.offsets_for_times([TopicPartition(job["topic"], 0, job["time"])], 30))
        else:
            consumer.assign([TopicPartition(job["topic"], 0, job["offset"])])
        poll(job, consumer)


def join(job: Job) -> None:
    settings = configured(job, {"group.id": job["group"], "auto.offset.reset": "earliest"})
    # It does not wait for one commit before it sends the next, and its heartbeats queue behind them.
    settings |= {"auto.commit.interval.ms": 1000, "heartbeat.interval.ms": 300}
    with closing(Consumer(settings)) as consumer:
        consumer.subscribe([job["topic"]])
        poll(job, consumer)


def write_now(producer: Any, topic: str, value: str | bytes) -> None:
    errors = []
    producer.produce(topic, value, partition=0, on_delivery=lambda error, _: errors.append(error))
    producer.flush()
    if errors != [None]:
        raise KafkaException(*errors)


def transact(job: Job) -> None:
    producer = Producer(configured(job, {"transactional.id": job["id"], "transaction.timeout.ms": job["timeout"]}))
    while "stop" not in (message := job.inbox.get()):
        try:
            match message["step"]:
                case "init":
                    producer.init_transactions()
                case "begin":
                    producer.begin_transaction()
                case "write":
                    write_now(producer, message["topic"], message["value"])
                case "commit":
                    producer.commit_transaction()
                case "abort":
                    producer.abort_transaction()
            job.report("step")
        except (KafkaException, SystemError) as error:
            job.report("step", error=f"{error!r}, from {error.__cause__!r}")


def copy(job: Job) -> None:
    producer = Producer(configured(job, {"transactional.id": job["id"]}))
    producer.init_transactions()
    settings = {"group.id": job["group"], "auto.offset.reset": "earliest", "enable.auto.commit": False}
    with closing(Consumer(configured(job, settings))) as consumer:
        consumer.subscribe([job["topic"]])
        messages = consumer.consume(job["count"])
        producer.begin_transaction()
        for message in messages:
            producer.produce(job["to"], message.value(), message.key(), partition=0)
        producer.flush()
        positions = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
        if job["step"] == "commit":
            producer.commit_transaction()
        else:
            producer.abort_transaction()


def topics(job: Job) -> list[str]:
    errors: list[Any] = []
    client = Producer(configured(job, {"error_cb": errors.append}))
    # It tries for ever, and tells only the callback why it cannot connect.
    while not errors:
        with suppress(KafkaException):
            return list(client.list_topics(timeout=1).topics)
        client.poll(0)
    raise KafkaException(*errors)


def admin(job: Job) -> object:
    client, name = AdminClient(configured(job, {})), job["name"]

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


serve(version, produce, consume, join, transact, copy, topics, admin)
