//! `millrace consume`: a line for each record.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use futures_lite::future::poll_once;
use millrace_client::{Consumer, ConsumerConfig, ConsumerRecord, Offset, Position};
use serde_json::{Value, json};

use super::client::{self, Brokers, Format, Output, explain, while_output_is_read, write_json};

#[derive(clap::Args)]
pub struct Args {
    topic: String,

    #[command(flatten)]
    brokers: Brokers,

    /// Where to begin in each partition: start, end, an offset, or @ and milliseconds since 1970
    #[arg(long, default_value = "start", value_name = "start|end|N|@MS", value_parser = parse_position)]
    from: Position,

    /// Exit after the records that were there when the command began
    #[arg(long)]
    exit_at_end: bool,

    /// Exit after this many records
    #[arg(short = 'n', long)]
    count: Option<u64>,

    /// Read only this partition
    #[arg(short, long, value_name = "N")]
    partition: Option<i32>,

    /// Print each record's key, if it has one, and this text before its value
    #[arg(short, long, value_name = "TEXT")]
    key_separator: Option<String>,

    /// With json, a line also has the partition, offset, timestamp, key and headers, and invalid UTF-8 is replaced
    #[arg(long, value_enum, default_value_t)]
    format: Format,

    /// Consumer groups are not supported yet
    #[arg(long, value_name = "G")]
    group: Option<String>,
}

fn parse_position(text: &str) -> Result<Position, &'static str> {
    let number = |text: &str| text.parse().ok().filter(|number| *number >= 0);
    let position = match (text, text.strip_prefix('@')) {
        ("start", _) => Some(Position::Start),
        ("end", _) => Some(Position::End),
        (_, Some(time)) => number(time).map(Position::Time),
        _ => number(text).map(Offset).map(Position::Offset),
    };
    position.ok_or("use start, end, an offset, or @ and milliseconds since 1970")
}

pub fn run(args: Args) -> Result<()> {
    if args.group.is_some() {
        bail!("consumer groups are not supported yet: leave out --group, and choose where to begin with --from");
    }
    client::run(async |output| while_output_is_read(consume(&args, output)).await)
}

async fn consume(args: &Args, output: &mut Output) -> Result<()> {
    let topic = &args.topic;
    let mut consumer = Consumer::connect(&args.brokers.config(), ConsumerConfig::default()).await.map_err(explain)?;
    let ends = if args.exit_at_end { assign(&mut consumer, args, Position::End).await? } else { BTreeMap::new() };
    for (partition, start) in assign(&mut consumer, args, args.from).await? {
        if let Some(&end) = ends.get(&partition).filter(|end| **end <= start) {
            let beyond = start > end && matches!(args.from, Position::Offset(_));
            ensure!(!beyond, "offset {start} is outside {topic}-{partition}, which ends at {end}");
            consumer.unassign(topic, partition);
        }
    }
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        let next = match poll_once(consumer.recv()).await {
            Some(next) => next,
            None => {
                output.flush()?;
                consumer.recv().await
            }
        };
        let Some(record) = next.transpose()? else { break };
        write_record(output, &record, args)?;
        if ends.get(&record.partition).is_some_and(|end| record.offset.next() >= *end) {
            consumer.unassign(topic, record.partition);
        }
    }
    Ok(())
}

async fn assign(consumer: &mut Consumer, args: &Args, from: Position) -> Result<BTreeMap<i32, Offset>> {
    Ok(match args.partition {
        Some(partition) => [(partition, consumer.assign(&args.topic, partition, from).await?)].into(),
        None => (0..).zip(consumer.assign_topic(&args.topic, from).await?).collect(),
    })
}

fn write_record(output: &mut Output, record: &ConsumerRecord, args: &Args) -> io::Result<()> {
    if args.format == Format::Json {
        let text = |bytes: Option<&[u8]>| Value::from(bytes.map(String::from_utf8_lossy));
        let headers: Value =
            record.headers.iter().map(|(key, value)| json!({ "key": key, "value": text(value) })).collect();
        let record = json!({
            "partition": record.partition,
            "offset": record.offset,
            "timestamp": record.timestamp,
            "key": text(record.key.as_deref()),
            "value": text(record.value.as_deref()),
            "headers": headers,
        });
        return write_json(output, &record);
    }
    if let (Some(key), Some(separator)) = (&record.key, &args.key_separator) {
        output.write_all(key)?;
        output.write_all(separator.as_bytes())?;
    }
    output.write_all(record.value.as_deref().unwrap_or_default())?;
    output.write_all(b"\n")
}
