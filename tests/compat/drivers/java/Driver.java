import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.kafka.common.utils.internals.AppInfoParser;

/** Drives the Java client and Kafka's tools. driver.py describes the interface. */
final class Driver {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final PrintStream OUT =
      new PrintStream(new FileOutputStream(FileDescriptor.out), true, StandardCharsets.UTF_8);

  record Job(JsonNode fields, BlockingQueue<JsonNode> inbox) {
    String text(String name) {
      return fields.path(name).asText();
    }

    /** For a job that is sent nothing else. */
    boolean stopped() {
      return !inbox.isEmpty();
    }

    void report(String event, Map<String, ?> details) {
      var line = JSON.createObjectNode().put("job", fields.get("job").asInt()).put("event", event);
      details.forEach((name, value) -> line.set(name, JSON.valueToTree(value)));
      OUT.println(line);
    }

    void fail(Throwable error) {
      error.printStackTrace();
      report("failed", Map.of("error", describe(error)));
    }
  }

  static String describe(Throwable error) {
    return error.getCause() == null ? error.toString() : error + ", from " + describe(error.getCause());
  }

  public static void main(String[] arguments) throws IOException {
    Tools.capture();
    var jobs = new HashMap<Integer, Job>();
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      var message = JSON.readTree(line);
      if (message.has("command")) {
        var job = new Job(message, new LinkedBlockingQueue<>());
        jobs.put(message.get("job").asInt(), job);
        new Thread(() -> run(job)).start();
      } else {
        jobs.get(message.get("job").asInt()).inbox.add(message);
      }
    }
    Runtime.getRuntime().halt(0);
  }

  private static void run(Job job) {
    try {
      Object result = "";
      switch (job.text("command")) {
        case "version" -> result = AppInfoParser.getVersion();
        case "produce" -> Client.produce(job);
        case "consume" -> Client.consume(job);
        case "join" -> Client.join(job);
        case "transact" -> Transactions.transact(job);
        case "copy" -> Transactions.copy(job);
        case "topics" -> result = Client.topics(job);
        case "admin" -> result = Client.admin(job);
        case "tool" -> result = Tools.run(job);
        default -> throw new IllegalArgumentException(job.text("command"));
      }
      job.report("done", Map.of("result", result));
    } catch (Exception | Error error) {
      job.fail(error);
    }
  }
}
