import java.io.ByteArrayOutputStream;
import java.io.OutputStream;
import java.io.PrintStream;
import java.lang.reflect.InvocationTargetException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Map;
import java.util.Objects;
import org.apache.kafka.common.utils.internals.Exit;

/** Runs Kafka's tools inside this JVM, since starting one for each would take most of the time. */
final class Tools {
  private static final class Run {
    final ByteArrayOutputStream output = new ByteArrayOutputStream();
    Integer status;
  }

  private static final InheritableThreadLocal<Run> CURRENT = new InheritableThreadLocal<>();

  /** From now on, what a tool's threads print and the status that they exit with go to its run. */
  static void capture() {
    var log = System.err;
    var router =
        new OutputStream() {
          @Override
          public void write(int b) {
            log.write(b);
            if (CURRENT.get() != null) {
              CURRENT.get().output.write(b);
            }
          }
        };
    System.setOut(new Unclosable(router));
    System.setErr(new Unclosable(router));
    Exit.setShutdownHookAdder((name, hook) -> {});
    Exit.setExitProcedure(
        (status, message) -> {
          // A tool that catches this error may exit again.
          CURRENT.get().status = Objects.requireNonNullElse(CURRENT.get().status, status);
          throw new Error("exit");
        });
  }

  private static final class Unclosable extends PrintStream {
    Unclosable(OutputStream target) {
      super(target, true, StandardCharsets.UTF_8);
    }

    @Override
    public void close() {}
  }

  static Map<String, ?> run(Driver.Job job) throws ReflectiveOperationException {
    var arguments = new ArrayList<String>();
    job.fields().get("arguments").forEach(argument -> arguments.add(argument.asText()));
    var main = Class.forName(job.text("class")).getMethod("main", String[].class);
    var run = new Run();
    CURRENT.set(run);
    try {
      main.invoke(null, (Object) arguments.toArray(String[]::new));
    } catch (InvocationTargetException thrown) {
      if (run.status == null) {
        thrown.getCause().printStackTrace();
        run.status = 1;
      }
    }
    var status = Objects.requireNonNullElse(run.status, 0);
    return Map.of("status", status, "output", run.output.toString(StandardCharsets.UTF_8));
  }
}
