//! `millrace produce`: a record for each line of standard input.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use millrace_client::{Acks, Compression, Delivery, Producer, ProducerConfig, Record, SendError, TransactionError};
use millrace_loadgen::Interrupt;
use tokio::sync::mpsc;

use super::client::{self, Brokers, Format, explain, parse_pair};
use super::record;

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

    /// Send a value that is exactly this text as null, which deletes its key from a compacted topic
    #[arg(long, value_name = "TEXT")]
    null_marker: Option<String>,

    /// With json, a line is an object as `consume` prints it: value, and any of key, headers, partition and timestamp
    #[arg(long, value_enum, default_value_t)]
    format: Format,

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

    /// Send all the lines in one transaction, and commit it at the end of the input. Fences the id's other producers
    #[arg(long, value_name = "ID")]
    transactional_id: Option<String>,

    /// How long that transaction may stay open before the brokers abort it
    #[arg(long, requires = "transactional_id", default_value_t = 60_000, value_name = "MS")]
    transaction_timeout_ms: u64,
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
    ensure!(
        args.format == Format::Text || (args.key_separator.is_none() && args.null_marker.is_none()),
        "JSON has its own keys and nulls: leave out --key-separator and --null-marker"
    );
    let client = args.brokers.config()?;
    let config = ProducerConfig {
        acks: args.acks,
        compression: args.compression,
        batch_bytes: args.batch_bytes,
        linger: Duration::ZERO,
        memory_bytes: 2 * MAX_LINE_BYTES,
        delivery_timeout: client.call_timeout,
        transactional_id: args.transactional_id.clone(),
        transaction_timeout: Duration::from_millis(args.transaction_timeout_ms),
        ..Default::default()
    };
    let headers: Vec<_> = args.headers.iter().map(|(name, value)| (name.as_str(), Some(value.as_bytes()))).collect();
    let template = Record { partition: args.partition, ..Record::to(&args.topic).headers(&headers) };
    client::run(async |_| {
        let producer = Producer::connect(&client, config).await.map_err(explain)?;
        // Before any input, so that a wrong topic is reported at once.
        producer.partitions(&args.topic).await?;
        let mut lines = Lines { producer, template, args: &args, unconfirmed: VecDeque::new(), next_line: 1 };
        if args.transactional_id.is_some() {
            return lines.transact().await;
        }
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
    args: &'a Args,
    /// With the numbers of their lines.
    unconfirmed: VecDeque<(u64, Delivery)>,
    next_line: u64,
}

impl Lines<'_> {
    async fn transact(&mut self) -> Result<()> {
        let mut interrupt = Interrupt::catch()?;
        self.producer.begin_transaction()?;
        let sent = tokio::select! {
            sent = self.send_all(read_input()) => sent,
            () = interrupt.received() => Err(anyhow!("interrupted")),
        };
        let end = async {
            let cause = match sent {
                Err(cause) => cause,
                Ok(()) => match self.producer.commit_transaction().await {
                    Err(TransactionError::Abortable(cause)) => cause.into(),
                    ended => return Ok(ended?),
                },
            };
            // If this fails, the transaction's timeout does the same.
            let _ = self.producer.abort_transaction().await;
            Err(cause.context("no line was committed"))
        };
        tokio::select! {
            ended = end => ended,
            () = interrupt.received() => bail!("stopped before the transaction's end was acknowledged"),
        }
    }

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
                        self.next_line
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
        let number = self.next_line;
        self.next_line += 1;
        let sent = match self.args.format {
            Format::Text => self.producer.send(self.split(line)).await,
            Format::Json if line.trim_ascii().is_empty() => return Ok(()),
            Format::Json => {
                let parsed = record::parse(line).map_err(|error| anyhow!("line {number} was not written: {error}"))?;
                let own = parsed.headers.iter().map(|(name, value)| (name.as_str(), value.as_deref()));
                let headers: Vec<_> = own.chain(self.template.headers.iter().copied()).collect();
                let record = Record {
                    topic: self.template.topic,
                    partition: self.template.partition.or(parsed.partition),
                    key: parsed.key.as_deref(),
                    value: parsed.value.as_deref(),
                    headers: &headers,
                    timestamp: parsed.timestamp,
                };
                self.producer.send(record).await
            }
        };
        self.unconfirmed.push_back((number, sent.map_err(|error| self.failure(number, &error))?));
        Ok(())
    }

    fn split<'a>(&'a self, line: &'a [u8]) -> Record<'a> {
        let split = self.args.key_separator.as_deref().map(str::as_bytes).and_then(|separator| {
            let position = line.windows(separator.len()).position(|window| window == separator)?;
            Some((Some(&line[..position]), &line[position + separator.len()..]))
        });
        let (key, value) = split.unwrap_or((None, line));
        let is_null = self.args.null_marker.as_deref().map(str::as_bytes) == Some(value);
        Record { key, value: (!is_null).then_some(value), ..self.template }
    }

    /// Cancelling it loses nothing. After a failure no later line is waited for.
    async fn confirm_oldest(&mut self) -> Result<()> {
        let Some(&mut (number, ref mut oldest)) = self.unconfirmed.front_mut() else { return Ok(()) };
        if let Err(error) = oldest.await {
            self.unconfirmed.clear();
            return Err(self.failure(number, &error));
        }
        self.unconfirmed.pop_front();
        Ok(())
    }

    fn failure(&self, line: u64, error: &SendError) -> anyhow::Error {
        if self.args.transactional_id.is_some() {
            return anyhow!("line {line} failed: {}", error.cause());
        }
        let fate = if matches!(error, SendError::Unknown(_)) { "may or may not be written" } else { "was not written" };
        let others = if line > 1 { "Every earlier line was written, and later" } else { "Later" };
        anyhow!("line {line} {fate}: {}. {others} ones may have been", error.cause())
    }
}
