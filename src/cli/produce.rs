//! `millrace produce`: a record for each line of standard input.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use millrace_client::{Acks, Compression, Delivery, Producer, ProducerConfig, Record, SendError};
use tokio::sync::mpsc;

use super::client::{self, Brokers, explain, parse_pair};

const MAX_LINE_BYTES: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Created if it is missing and the broker allows that
    topic: String,

    #[command(flatten)]
    brokers: Brokers,

    /// Send every record to this partition [default: by key, or else each in turn]
    #[arg(short, long, value_name = "N")]
    partition: Option<i32>,

    /// Take what comes before this text in a line as its key. A line without it has no key
    #[arg(short, long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_separator: Option<String>,

    /// A header for every record
    #[arg(short = 'H', long = "header", value_name = "KEY=VALUE", value_parser = parse_pair)]
    headers: Vec<(String, String)>,

    /// Who must have stored a record: all (the in-sync replicas), 1 (the leader) or 0 (nobody)
    #[arg(long, default_value = "all", value_parser = parse_acks, allow_negative_numbers = true)]
    acks: Acks,

    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, default_value_t, value_name = "CODEC")]
    compression: Compression,

    /// The size at which a batch is full. Keep it within the broker's message.max.bytes
    #[arg(long, default_value_t = ProducerConfig::default().batch_bytes, value_name = "BYTES")]
    batch_bytes: usize,
}

fn parse_acks(text: &str) -> Result<Acks, &'static str> {
    match text {
        "all" | "-1" => Ok(Acks::All),
        "1" => Ok(Acks::Leader),
        "0" => Ok(Acks::None),
        _ => Err("use all, 1 or 0"),
    }
}

pub fn run(args: Args) -> Result<()> {
    let client = args.brokers.config();
    let config = ProducerConfig {
        acks: args.acks,
        compression: args.compression,
        batch_bytes: args.batch_bytes,
        linger: Duration::ZERO,
        memory_bytes: 2 * MAX_LINE_BYTES,
        delivery_timeout: client.call_timeout,
        ..Default::default()
    };
    let headers: Vec<_> = args.headers.iter().map(|(name, value)| (name.as_str(), Some(value.as_bytes()))).collect();
    let template = Record { partition: args.partition, ..Record::to(&args.topic).headers(&headers) };
    client::run(async |_| {
        let producer = Producer::connect(&client, config).await.map_err(explain)?;
        // Before any input, so that a wrong topic is reported at once.
        producer.partitions(&args.topic).await?;
        let separator = args.key_separator.as_deref().map(str::as_bytes);
        let mut lines = Lines { producer, template, separator, unconfirmed: VecDeque::new(), confirmed: 0 };
        let sent = lines.send_all(read_input()).await;
        // The lines before a bad one are still delivered, and a failure among them comes first.
        while !lines.unconfirmed.is_empty() {
            lines.confirm_oldest().await?;
        }
        sent
    })
}

/// Reads on a thread of its own, which a terminal with nothing typed can block without delaying the exit.
fn read_input() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, chunks) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        loop {
            let chunk = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|bytes| buffer[..bytes].to_vec()),
            };
            if sender.blocking_send(chunk).is_err() {
                return;
            }
        }
    });
    chunks
}

struct Lines<'a> {
    producer: Producer,
    template: Record<'a>,
    separator: Option<&'a [u8]>,
    unconfirmed: VecDeque<Delivery>,
    /// How many lines come before those.
    confirmed: u64,
}

impl Lines<'_> {
    async fn send_all(&mut self, mut chunks: mpsc::Receiver<io::Result<Vec<u8>>>) -> Result<()> {
        let mut partial = Vec::new();
        loop {
            let chunk = tokio::select! {
                biased;
                confirmed = self.confirm_oldest(), if !self.unconfirmed.is_empty() => {
                    confirmed?;
                    continue;
                }
                chunk = chunks.recv() => chunk.transpose().map_err(|error| anyhow!("cannot read standard input: {error}"))?,
            };
            let Some(chunk) = chunk else { break };
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                let line = piece.strip_suffix(b"\n");
                if partial.len() + line.unwrap_or(piece).len() > MAX_LINE_BYTES {
                    bail!(
                        "line {} is longer than {MAX_LINE_BYTES} bytes, the most that a record may hold",
                        self.next_line()
                    );
                }
                match line {
                    None => partial.extend_from_slice(piece),
                    Some(line) if partial.is_empty() => self.send(line).await?,
                    Some(end) => {
                        partial.extend_from_slice(end);
                        self.send(&std::mem::take(&mut partial)).await?;
                    }
                }
            }
        }
        if partial.is_empty() { Ok(()) } else { self.send(&partial).await }
    }

    async fn send(&mut self, line: &[u8]) -> Result<()> {
        let split = self.separator.and_then(|separator| {
            let position = line.windows(separator.len()).position(|window| window == separator)?;
            Some((&line[..position], &line[position + separator.len()..]))
        });
        let record = split.map_or(self.template.value(line), |(key, value)| self.template.key(key).value(value));
        let delivery = self.producer.send(record).await.map_err(|error| failure(self.next_line(), &error))?;
        self.unconfirmed.push_back(delivery);
        Ok(())
    }

    /// Cancelling it loses nothing. After a failure no later line is waited for.
    async fn confirm_oldest(&mut self) -> Result<()> {
        let Some(oldest) = self.unconfirmed.front_mut() else { return Ok(()) };
        if let Err(error) = oldest.await {
            self.unconfirmed.clear();
            return Err(failure(self.confirmed + 1, &error));
        }
        self.unconfirmed.pop_front();
        self.confirmed += 1;
        Ok(())
    }

    fn next_line(&self) -> u64 {
        self.confirmed + self.unconfirmed.len() as u64 + 1
    }
}

fn failure(line: u64, error: &SendError) -> anyhow::Error {
    let fate = if matches!(error, SendError::Unknown(_)) { "may or may not be written" } else { "was not written" };
    let others = if line > 1 { "Every earlier line was written, and later" } else { "Later" };
    anyhow!("line {line} {fate}: {}. {others} ones may have been", error.cause())
}
