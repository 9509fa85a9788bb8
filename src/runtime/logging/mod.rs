//! The log, on standard error. Once it is detached, no thread that logs ever waits for whoever reads it.

mod format;
mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::panic::PanicHookInfo;
use std::sync::OnceLock;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub use self::format::Format;
use self::queue::Queue;

/// Holds the lines of about 50,000 partitions that fail over at once.
const QUEUED_BYTES: usize = 8 << 20;
/// How long a reader that is stuck can keep the process from ending, and its peers from noticing.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

static FORMAT: OnceLock<Format> = OnceLock::new();
static QUEUE: OnceLock<Queue> = OnceLock::new();

struct Logger;

impl<S: Subscriber> Layer<S> for Logger {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let line = format().event(event);
        match QUEUE.get() {
            Some(queue) => queue.offer(line),
            None => insist(line),
        }
    }
}

/// Call it once.
pub fn init(level: LevelFilter, format: Format) {
    FORMAT.get_or_init(|| format);
    let subscriber = tracing_subscriber::registry().with(level).with(Logger);
    tracing::subscriber::set_global_default(subscriber).expect("there is no other subscriber");
}

/// From now on a thread of its own does the writing, and the process must [`flush`] before it ends.
pub fn detach() -> io::Result<()> {
    let queue = Queue::start(io::stderr(), QUEUED_BYTES, format())?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

pub fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.flush(FLUSH_PATIENCE);
    }
}

pub fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, Queue::dropped)
}

/// Why the process is about to end. It is written at any level, and however full the queue is.
pub fn report_failure(cause: &str) {
    insist(match format() {
        Format::Text => format!("error: {cause}\n"),
        Format::Json => Format::Json.line(Level::ERROR, cause),
    });
}

pub(super) fn report_panic(cause: &PanicHookInfo<'_>) {
    let thread = std::thread::current();
    insist(format().line(Level::ERROR, &format!("the thread {} {cause}", thread.name().unwrap_or("without a name"))));
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        backtrace.to_string().lines().for_each(|frame| insist(format().line(Level::ERROR, frame)));
    }
    flush();
}

fn format() -> Format {
    FORMAT.get().copied().unwrap_or_default()
}

fn insist(line: String) {
    match QUEUE.get() {
        Some(queue) => queue.insist(line),
        // There is nowhere to report that this failed.
        None => _ = io::stderr().write_all(line.as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    const IS_CHILD: &str = "LOGGING_TEST_CHILD";

    /// It runs itself as a process of its own, which it can abort.
    #[test]
    fn a_panic_follows_every_earlier_line_and_ends_the_process_even_if_nobody_reads() {
        if std::env::var_os(IS_CHILD).is_some() {
            let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
            rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
            init(LevelFilter::INFO, Format::Json);
            crate::runtime::process::prepare();
            detach().unwrap();
            (0..2000).for_each(|number| tracing::info!("line {number}"));
            panic!("on purpose");
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("a_panic_follows_every_earlier_line").env(IS_CHILD, "").env("RUST_BACKTRACE", "0");
        let output = child.output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        let lines: Vec<serde_json::Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!((output.status.code(), lines.len()), (None, 2001));
        assert!(lines[2000]["message"].as_str().unwrap().ends_with("on purpose"), "{}", lines[2000]);

        let (_unread, pipe) = io::pipe().unwrap();
        assert_eq!(child.stdout(Stdio::null()).stderr(pipe).status().unwrap().code(), None);
    }
}
