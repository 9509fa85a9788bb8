//! `millrace consume`: a line for each record.

mod member;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_lite::future::poll_once;
use millrace_client::{Admin, Consumer, ConsumerConfig, ConsumerRecord, Isolation, Offset, Position};
use tokio::time::timeout;

use super::client::{self, Brokers, Format, Output, explain, while_output_is_read, write_json};
use super::position::{self, Place};
use super::record;

#[derive(clap::Args)]
pub struct Args {
    topic: String,

    #[command(flatten)]
    brokers: Brokers,

    /// Where to begin in each partition: an offset, the last N, milliseconds since 1970, or an age such as -10m. With a
    /// group, only where it has no offset
    #[arg(long, default_value = "start", value_name = position::FORMS, allow_hyphen_values = true)]
    from: Place,

    /// Exit after the records that were there when the command began
    #[arg(long)]
    exit_at_end: bool,

    /// read_committed leaves out the records of aborted transactions, and waits for those that are open
    #[arg(long, default_value = "read_uncommitted", value_name = "LEVEL")]
    isolation: Isolation,

    /// Exit after this many records
    #[arg(short = 'n', long)]
    count: Option<u64>,

    /// Read only this partition
    #[arg(short, long, value_name = "N", conflicts_with = "group")]
    partition: Option<i32>,

    /// Print each record's key, if it has one, and this text before its value
    #[arg(short, long, value_name = "TEXT")]
    key_separator: Option<String>,

    /// Begin each line with the record's headers, as KEY=VALUE,... and a tab
    #[arg(short = 'H', long)]
    headers: bool,

    /// With json, a line also has the partition, offset, timestamp, key and headers, in the form that `produce` takes
    #[arg(long, value_enum, default_value_t)]
    format: Format,

    #[command(flatten)]
    member: member::Args,
}

/// How often to look for partitions that have reached their ends without a record, as after a transaction's marker.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// An offset for each partition.
type Places = BTreeMap<i32, Offset>;

pub fn run(args: Args) -> Result<()> {
    client::run(async |output| {
        let admin = Admin::connect(&args.brokers.config()?).await.map_err(explain)?.with_isolation(args.isolation);
        let (starts, ends) = span(&admin, &args).await?;
        drop(admin);
        match args.member.config() {
            Some(group) => member::consume(&args, group, &starts, &ends, output).await,
            None => while_output_is_read(consume(&args, &starts, &ends, output)).await,
        }
    })
}

/// Where to begin, and where to end if anywhere.
async fn span(admin: &Admin, args: &Args) -> Result<(Places, Places)> {
    let topic = &args.topic;
    let partitions = position::partitions(admin, topic, args.partition).await?;
    let find = async |place: Place| {
        let offsets = place.offsets(admin, topic, &partitions).await?;
        anyhow::Ok(Places::from_iter(partitions.iter().copied().zip(offsets)))
    };
    let ends = if args.exit_at_end { find(Place::At(Position::End)).await? } else { Places::new() };
    // A member's rule for resets finds these two, and does not fail while a partition is offline.
    let is_left_to_group =
        args.member.config().is_some() && matches!(args.from, Place::At(Position::Start | Position::End));
    let starts = if is_left_to_group && !args.exit_at_end { Places::new() } else { find(args.from).await? };
    if let Place::At(Position::Offset(start)) = args.from {
        for (partition, &end) in &ends {
            ensure!(start <= end, "offset {start} is outside {topic}-{partition}, which ends at {end}");
        }
    }
    Ok((starts, ends))
}

async fn consume(args: &Args, starts: &Places, ends: &Places, output: &mut Output) -> Result<()> {
    let topic = &args.topic;
    let config = ConsumerConfig { isolation: args.isolation, ..Default::default() };
    let mut consumer = Consumer::connect(&args.brokers.config()?, config).await.map_err(explain)?;
    let anywhere = Position::Offset(Offset(0));
    match args.partition {
        Some(partition) => _ = consumer.assign(topic, partition, anywhere).await?,
        None => _ = consumer.assign_topic(topic, anywhere).await?,
    }
    for at in consumer.assignment() {
        match starts.get(&at.partition) {
            Some(start) if ends.get(&at.partition).is_none_or(|end| start < end) => {
                consumer.seek_to_offset(topic, at.partition, *start)?;
            }
            _ => consumer.unassign(topic, at.partition),
        }
    }
    let mut left = args.count.unwrap_or(u64::MAX);
    while left > 0 {
        let next = match poll_once(consumer.recv()).await {
            Some(next) => next,
            None => {
                output.flush()?;
                let Ok(next) = timeout(LOOK_INTERVAL, consumer.recv()).await else {
                    for (&partition, &end) in ends {
                        if consumer.position(topic, partition) >= Some(end) {
                            consumer.unassign(topic, partition);
                        }
                    }
                    continue;
                };
                next
            }
        };
        let Some(record) = next.transpose()? else { break };
        if ends.get(&record.partition).is_none_or(|end| record.offset < *end) {
            write_record(output, &record, args)?;
            left -= 1;
        }
        if ends.get(&record.partition).is_some_and(|end| record.offset.next() >= *end) {
            consumer.unassign(topic, record.partition);
        }
    }
    Ok(())
}

fn write_record(output: &mut Output, record: &ConsumerRecord, args: &Args) -> io::Result<()> {
    let ConsumerRecord { partition, offset, timestamp, key, value, headers, .. } = record;
    if args.format == Format::Json {
        let mut line = record::to_json(*offset, *timestamp, key.as_deref(), value.as_deref(), headers);
        line["partition"] = (*partition).into();
        return write_json(output, &line);
    }
    if args.headers {
        for (number, (key, value)) in headers.iter().enumerate() {
            write!(output, "{}{key}=", if number == 0 { "" } else { "," })?;
            output.write_all(value.unwrap_or_default())?;
        }
        output.write_all(b"\t")?;
    }
    if let (Some(key), Some(separator)) = (key, &args.key_separator) {
        output.write_all(key)?;
        output.write_all(separator.as_bytes())?;
    }
    output.write_all(value.as_deref().unwrap_or_default())?;
    output.write_all(b"\n")
}
