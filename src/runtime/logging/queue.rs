//! Lines on their way to the thread that writes them.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use tracing::Level;

use super::Format;

/// A pipe takes a write of this size whole, so lines do not mix with those of other processes.
const WRITE_BYTES: usize = 4096;

pub struct Queue {
    lines: Sender<String>,
    limit_bytes: usize,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    unwritten_bytes: AtomicUsize,
    dropped: AtomicU64,
}

impl Queue {
    pub fn start(output: impl Write + Send + 'static, limit_bytes: usize, format: Format) -> io::Result<Self> {
        let ((lines, queued), counts) = (mpsc::channel(), Arc::<Counts>::default());
        let shared = counts.clone();
        thread::Builder::new().name("log".to_owned()).spawn(move || write_all(&queued, output, &shared, format))?;
        Ok(Self { lines, limit_bytes, counts })
    }

    /// Drops the line if there is no room for it.
    pub fn offer(&self, line: String) {
        if self.counts.unwritten_bytes.load(SeqCst) + line.len() <= self.limit_bytes {
            self.insist(line);
        } else {
            self.counts.dropped.fetch_add(1, SeqCst);
        }
    }

    pub fn insist(&self, mut line: String) {
        line.shrink_to_fit();
        self.counts.unwritten_bytes.fetch_add(line.len(), SeqCst);
        _ = self.lines.send(line);
    }

    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(SeqCst)
    }

    pub fn flush(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.counts.unwritten_bytes.load(SeqCst) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn write_all(queued: &Receiver<String>, mut output: impl Write, counts: &Counts, format: Format) {
    let (mut next, mut reported) = (None, 0);
    while let Some(mut text) = next.take().or_else(|| queued.recv().ok()) {
        for line in queued.try_iter() {
            if text.len() + line.len() > WRITE_BYTES {
                next = Some(line);
                break;
            }
            text += &line;
        }
        let dropped = counts.dropped.load(SeqCst);
        if output.write_all(text.as_bytes()).is_err() {
            counts.dropped.fetch_add(text.lines().count() as u64, SeqCst);
        } else if dropped > reported {
            let notice = format!("dropped {} log lines: standard error did not take them in time", dropped - reported);
            if output.write_all(format.line(Level::WARN, &notice).as_bytes()).is_ok() {
                reported = dropped;
            }
        }
        counts.unwritten_bytes.fetch_sub(text.len(), SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_nobody_reading_lines_are_dropped_and_counted_and_the_rest_keep_their_order() {
        let (reader, pipe) = io::pipe().unwrap();
        let queue = Queue::start(pipe, 2 << 20, Format::Text).unwrap();
        (0..50_000).for_each(|number| queue.offer(format!("{number:0100}\n")));
        queue.insist("last words\n".to_owned());
        queue.flush(Duration::from_millis(1));
        let dropped = queue.dropped();
        drop(queue);

        let text = io::read_to_string(reader).unwrap();
        let kept: Vec<u64> = text.lines().filter_map(|line| line.parse().ok()).collect();
        assert!(dropped > 0 && kept.is_sorted() && text.ends_with("last words\n"));
        assert_eq!(kept.len() as u64 + dropped, 50_000);
        let notices = text.lines().filter_map(|line| line.split_once("dropped ")?.1.split(' ').next());
        assert_eq!(notices.map(|count| count.parse::<u64>().unwrap()).sum::<u64>(), dropped);
    }

    #[test]
    fn lines_that_cannot_be_written_count_as_dropped() {
        let queue = Queue::start(io::Cursor::new([0u8; 0]), 1000, Format::Text).unwrap();
        ["one\n", "two\n"].into_iter().for_each(|line| queue.offer(line.to_owned()));
        queue.flush(Duration::from_secs(60));
        assert_eq!(queue.dropped(), 2);
    }
}
