import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.GroupListing;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.consumer.RoundRobinAssignor;
import org.apache.kafka.clients.consumer.StickyAssignor;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The commands that use the Java client. */
final class Client {
  private static final Map<String, Class<?>> ASSIGNORS =
      Map.of(
          "range", RangeAssignor.class,
          "roundrobin", RoundRobinAssignor.class,
          "sticky", StickyAssignor.class,
          "cooperative-sticky", CooperativeStickyAssignor.class);

  static Map<String, Object> settings(Driver.Job job) {
    var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", job.text("brokers")));
    for (var setting : job.fields().get("settings").properties()) {
      settings.put(setting.getKey(), setting.getValue().asText());
    }
    return settings;
  }

  static void produce(Driver.Job job) throws InterruptedException {
    var settings = settings(job);
    settings.put("compression.type", job.text("codec"));
    var text = new StringSerializer();
    try (var producer = new KafkaProducer<>(settings, text, text)) {
      for (var next = job.inbox().take(); !next.has("stop"); next = job.inbox().take()) {
        for (var fields : next.get("records")) {
          var record =
              new ProducerRecord<>(
                  job.text("topic"), 0, fields.get("key").textValue(), fields.get("value").textValue());
          for (var header : job.fields().get("headers")) {
            record.headers().add(header.get(0).asText(), header.get(1).asText().getBytes(UTF_8));
          }
          producer.send(
              record,
              (written, error) -> {
                if (error == null) {
                  job.report("acked", Map.of("offset", written.offset()));
                } else {
                  job.fail(error);
                }
              });
        }
      }
    }
  }

  static KafkaConsumer<String, String> consumer(Map<String, Object> settings) {
    return new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
  }

  static void consume(Driver.Job job) {
    try (var consumer = consumer(settings(job))) {
      var partition = new TopicPartition(job.text("topic"), 0);
      consumer.assign(List.of(partition));
      long offset = job.fields().path("offset").asLong();
      if (job.fields().has("time")) {
        var times = Map.of(partition, job.fields().get("time").asLong());
        offset = consumer.offsetsForTimes(times).get(partition).offset();
      }
      consumer.seek(partition, offset);
      poll(job, consumer);
    }
  }

  static void join(Driver.Job job) {
    var settings = settings(job);
    settings.put("group.id", job.text("group"));
    settings.put("auto.offset.reset", "earliest");
    settings.put("auto.commit.interval.ms", 200);
    settings.put("heartbeat.interval.ms", 300);
    if (job.fields().has("assignor")) {
      settings.put("partition.assignment.strategy", ASSIGNORS.get(job.text("assignor")).getName());
    }
    try (var consumer = consumer(settings)) {
      consumer.subscribe(List.of(job.text("topic")));
      poll(job, consumer);
    }
  }

  private static void poll(Driver.Job job, KafkaConsumer<String, String> consumer) {
    while (!job.stopped()) {
      for (var record : consumer.poll(Duration.ofMillis(100))) {
        var headers = new ArrayList<List<String>>();
        record.headers().forEach(h -> headers.add(List.of(h.key(), new String(h.value(), UTF_8))));
        var fields = new HashMap<String, Object>();
        fields.put("partition", record.partition());
        fields.put("offset", record.offset());
        fields.put("timestamp", record.timestamp());
        fields.put("key", record.key());
        fields.put("value", record.value());
        fields.put("headers", headers);
        job.report("record", fields);
      }
    }
  }

  static Object topics(Driver.Job job) throws ExecutionException, InterruptedException {
    try (var admin = Admin.create(settings(job))) {
      return admin.listTopics().names().get();
    }
  }

  static Object admin(Driver.Job job) throws ExecutionException, InterruptedException {
    var name = job.text("name");
    var topic = new ConfigResource(ConfigResource.Type.TOPIC, name);
    try (var admin = Admin.create(settings(job))) {
      switch (job.text("action")) {
        case "create" ->
            admin.createTopics(List.of(new NewTopic(name, Optional.of(2), Optional.empty()))).all().get();
        case "grow" -> admin.createPartitions(Map.of(name, NewPartitions.increaseTo(3))).all().get();
        case "set" -> {
          var entry = new ConfigEntry("retention.ms", job.text("value"));
          var change = new AlterConfigOp(entry, AlterConfigOp.OpType.SET);
          admin.incrementalAlterConfigs(Map.of(topic, List.of(change))).all().get();
        }
        case "get" -> {
          return admin.describeConfigs(List.of(topic)).all().get().get(topic).get("retention.ms").value();
        }
        case "delete" -> admin.deleteTopics(List.of(name)).all().get();
        case "list-groups" -> {
          return admin.listGroups().all().get().stream().map(GroupListing::groupId).toList();
        }
        case "describe-group" -> {
          return admin.describeConsumerGroups(List.of(name)).all().get().get(name).members().size();
        }
        case "delete-group" -> admin.deleteConsumerGroups(List.of(name)).all().get();
        default -> throw new IllegalArgumentException(job.text("action"));
      }
      return "";
    }
  }
}
