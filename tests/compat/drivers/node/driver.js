// Drives KafkaJS. driver.py describes the interface.
"use strict";

const { EventEmitter, on } = require("node:events");
const readline = require("node:readline");
const zstd = require("@bokuweb/zstd-wasm");
const kafkajs = require("kafkajs");
const lz4 = require("lz4-napi");

const { CompressionCodecs, CompressionTypes, ConfigResourceTypes } = kafkajs;
const CODECS = ["none", "gzip", "snappy", "lz4", "zstd"];

// KafkaJS comes with gzip alone, and its users plug in the rest.
CompressionCodecs[CompressionTypes.Snappy] = require("kafkajs-snappy");
CompressionCodecs[CompressionTypes.LZ4] = () => ({
  compress: (encoder) => lz4.compressFrame(encoder.buffer),
  decompress: (buffer) => lz4.decompressFrame(buffer),
});
CompressionCodecs[CompressionTypes.ZSTD] = () => ({
  compress: async (encoder) => Buffer.from(zstd.compress(encoder.buffer)),
  decompress: async (buffer) => Buffer.from(zstd.decompress(buffer)),
});

class Job {
  constructor(fields) {
    Object.assign(this, fields);
    this.inbox = new EventEmitter();
    this.batches = on(this.inbox, "records", { close: ["stop"] });
    this.stopped = new Promise((resolve) => this.inbox.once("stop", resolve));
    this.kafka = new kafkajs.Kafka({
      brokers: this.brokers.split(","),
      logLevel: kafkajs.logLevel.WARN,
      logCreator: () => (entry) => console.error(JSON.stringify(entry.log)),
      // The default of 5 does not outlast an election.
      retry: { retries: 100, maxRetryTime: 1000 },
    });
  }

  report(event, details) {
    console.log(JSON.stringify({ job: this.job, event, ...details }));
  }

  fail(error) {
    console.error(error);
    this.report("failed", { error: String(error) });
  }
}

async function connected(client, work) {
  await client.connect();
  try {
    return await work(client);
  } finally {
    await client.disconnect();
  }
}

function produce(job) {
  const retry = { retries: Number.MAX_SAFE_INTEGER };
  const createPartitioner = kafkajs.Partitioners.DefaultPartitioner;
  const options = { idempotent: true, maxInFlightRequests: 1, retry, createPartitioner };
  const [headers, compression] = [Object.fromEntries(job.headers), CODECS.indexOf(job.codec)];
  return connected(job.kafka.producer(options), async (producer) => {
    for await (const [records] of job.batches) {
      const messages = records.map((record) => ({ ...record, headers, partition: 0 }));
      const [written] = await producer.send({ topic: job.topic, compression, messages });
      messages.forEach((_, n) => job.report("acked", { offset: Number(written.baseOffset) + n }));
    }
  });
}

function read(job, groupId, autoCommit, started) {
  const options = { groupId, heartbeatInterval: 300, maxWaitTimeInMs: 300 };
  return connected(job.kafka.consumer(options), async (consumer) => {
    consumer.on(consumer.events.CRASH, ({ payload }) => payload.restart || job.fail(payload.error));
    await consumer.subscribe({ topics: [job.topic], fromBeginning: true });
    const running = consumer.run({
      autoCommit,
      eachMessage: async ({ partition, message }) =>
        job.report("record", {
          partition,
          offset: Number(message.offset),
          timestamp: Number(message.timestamp),
          key: message.key?.toString() ?? null,
          value: message.value?.toString() ?? null,
          headers: Object.entries(message.headers).map(([name, value]) => [name, value.toString()]),
        }),
    });
    started(consumer);
    await running;
    await job.stopped;
  });
}

// It cannot read without a group.
async function consume(job) {
  let offset = job.offset;
  if (job.time !== undefined) {
    const find = (admin) => admin.fetchTopicOffsetsByTimestamp(job.topic, job.time);
    [{ offset }] = await connected(job.kafka.admin(), find);
  }
  const seek = (consumer) => consumer.seek({ topic: job.topic, partition: 0, offset: String(offset) });
  await read(job, `kafkajs-alone-${job.job}`, false, seek);
}

function admin(job) {
  const { name } = job;
  const resource = { type: ConfigResourceTypes.TOPIC, name };
  const actions = {
    create: (client) =>
      client.createTopics({ topics: [{ topic: name, numPartitions: 2, replicationFactor: 3 }], waitForLeaders: false }),
    grow: (client) => client.createPartitions({ topicPartitions: [{ topic: name, count: 3 }] }),
    set: (client) =>
      client.alterConfigs({
        resources: [{ ...resource, configEntries: [{ name: "retention.ms", value: job.value }] }],
      }),
    get: async (client) => {
      const { resources } = await client.describeConfigs({ resources: [resource] });
      return resources[0].configEntries.find((entry) => entry.configName === "retention.ms").configValue;
    },
    delete: (client) => client.deleteTopics({ topics: [name] }),
    "list-groups": async (client) => (await client.listGroups()).groups.map((group) => group.groupId),
    "describe-group": async (client) => (await client.describeGroups([name])).groups[0].members.length,
    "delete-group": (client) => client.deleteGroups([name]),
  };
  return connected(job.kafka.admin(), actions[job.action]);
}

const COMMANDS = {
  version: async () => require("kafkajs/package.json").version,
  join: (job) => read(job, job.group, true, () => {}),
  produce,
  consume,
  admin,
};

async function main() {
  await zstd.init();
  const jobs = new Map();
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const message = JSON.parse(line);
    if (message.command) {
      const job = new Job(message);
      jobs.set(message.job, job);
      COMMANDS[message.command](job).then(
        (result) => job.report("done", { result }),
        (error) => job.fail(error),
      );
    } else {
      jobs.get(message.job).inbox.emit(message.stop ? "stop" : "records", message.records);
    }
  }
  process.exit(0);
}

main();
