import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringSerializer;

/** The commands that use the Java client's transactions. */
final class Transactions {
  private static KafkaProducer<String, String> producer(Driver.Job job) {
    var settings = Client.settings(job);
    settings.put("transactional.id", job.text("id"));
    settings.put("transaction.timeout.ms", job.fields().path("timeout").asInt(60_000));
    return new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
  }

  private static void take(KafkaProducer<String, String> producer, String step) {
    switch (step) {
      case "init" -> producer.initTransactions();
      case "begin" -> producer.beginTransaction();
      case "commit" -> producer.commitTransaction();
      case "abort" -> producer.abortTransaction();
      default -> throw new IllegalArgumentException(step);
    }
  }

  static void transact(Driver.Job job) throws InterruptedException {
    try (var producer = producer(job)) {
      for (var next = job.inbox().take(); !next.has("stop"); next = job.inbox().take()) {
        try {
          if (next.get("step").asText().equals("write")) {
            var topic = next.get("topic").asText();
            producer.send(new ProducerRecord<>(topic, 0, null, next.get("value").asText())).get();
          } else {
            take(producer, next.get("step").asText());
          }
          job.report("step", Map.of());
        } catch (KafkaException | ExecutionException error) {
          job.report("step", Map.of("error", Driver.describe(error)));
        }
      }
    }
  }

  static void copy(Driver.Job job) {
    var settings = Client.settings(job);
    settings.put("group.id", job.text("group"));
    settings.put("auto.offset.reset", "earliest");
    settings.put("enable.auto.commit", false);
    try (var producer = producer(job);
        var consumer = Client.consumer(settings)) {
      producer.initTransactions();
      consumer.subscribe(List.of(job.text("topic")));
      producer.beginTransaction();
      var offsets = new HashMap<TopicPartition, OffsetAndMetadata>();
      for (int left = job.fields().get("count").asInt(); left > 0; ) {
        var records = consumer.poll(Duration.ofMillis(100));
        records.forEach(r -> producer.send(new ProducerRecord<>(job.text("to"), 0, r.key(), r.value())));
        offsets.putAll(records.nextOffsets());
        left -= records.count();
      }
      producer.flush();
      producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
      take(producer, job.text("step"));
    }
  }
}
