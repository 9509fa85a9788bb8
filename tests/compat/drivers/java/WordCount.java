import java.io.IOException;
import java.util.List;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.Repartitioned;

/** A Kafka Streams application. Its arguments are a file of settings, the topic of lines and the topic of counts. */
final class WordCount {
  public static void main(String[] arguments) throws IOException {
    var text = Serdes.String();
    var builder = new StreamsBuilder();
    builder.stream(arguments[1], Consumed.with(text, text))
        .flatMapValues(line -> List.of(line.split(" ")))
        .selectKey((key, word) -> word)
        .repartition(Repartitioned.with(text, text).withName("words").withNumberOfPartitions(3))
        .groupByKey()
        .count(Materialized.as("counts"))
        .toStream()
        .mapValues(count -> count.toString())
        .to(arguments[2], Produced.with(text, text));
    var streams = new KafkaStreams(builder.build(), Utils.loadProps(arguments[0]));
    streams.setStateListener(
        (state, before) -> {
          if (state == KafkaStreams.State.ERROR) {
            Runtime.getRuntime().halt(1);
          }
        });
    streams.start();
  }
}
