//! `millrace txn`: transactional ids and their transactions.

use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use millrace_client::{Admin, Offset, TopicPartition, Transaction};
use millrace_loadgen::units;
use millrace_wire::txn::{ListTransactionsRequest, TransactionListing};
use serde_json::{Value, json};

use super::client::{Brokers, Format, Output, write_json};
use super::table::{or_dash, printable, write_table};

const STATES: [&str; 6] = ["Empty", "Ongoing", "PrepareCommit", "PrepareAbort", "CompleteCommit", "CompleteAbort"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print each transactional id with its state and its producer's id
    List {
        /// Only those in this state, such as Ongoing. May be repeated
        #[arg(long = "state", value_name = "STATE", value_parser = parse_state)]
        states: Vec<String>,

        /// Only those whose latest transaction began longer ago than this, such as 5m
        #[arg(long, value_name = "TIME", value_parser = units::duration)]
        older_than: Option<Duration>,

        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Print an id's latest transaction, and where it holds up the readers of each partition
    Describe {
        id: String,

        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Abort an id's open transaction, and fence its producer
    Abort {
        #[arg(required_unless_present = "topic", conflicts_with = "Hanging")]
        id: Option<String>,

        #[command(flatten)]
        hanging: Option<Hanging>,
    },
}

#[derive(clap::Args)]
#[group(requires_all = ["topic", "partition", "first_offset"])]
struct Hanging {
    /// Instead, abort on one partition a transaction that no coordinator knows. This would tear any other
    #[arg(long, required = false)]
    topic: String,

    /// That partition
    #[arg(short, long, value_name = "N", required = false)]
    partition: i32,

    /// Where that transaction begins, which is where committed readers stand still
    #[arg(long, value_name = "OFFSET", required = false)]
    first_offset: i64,
}

fn parse_state(text: &str) -> Result<String, String> {
    let state = STATES.into_iter().find(|state| state.eq_ignore_ascii_case(text));
    state.map(String::from).ok_or_else(|| format!("use one of {}", STATES.join(", ")))
}

pub fn run(Args { brokers, action }: Args) -> Result<()> {
    brokers.administer(async |admin, output| match action {
        Action::List { states, older_than, format } => {
            let min_duration_ms = older_than.map_or(-1, |age| age.as_millis().try_into().unwrap_or(i64::MAX));
            let filter = ListTransactionsRequest { states, producer_ids: Vec::new(), min_duration_ms };
            list(&admin.list_transactions(&filter).await?, format, output)
        }
        Action::Describe { id, format } => describe(admin, &id, format, output).await,
        Action::Abort { hanging: Some(Hanging { topic, partition, first_offset }), .. } => {
            Ok(admin.abort_on_partition(&topic, partition, Offset(first_offset)).await?)
        }
        Action::Abort { id, .. } => Ok(admin.abort_transaction(&id.expect("one or the other is required")).await?),
    })
}

fn list(found: &[TransactionListing], format: Format, output: &mut Output) -> Result<()> {
    if format == Format::Json {
        let each = |TransactionListing { transactional_id, state, producer_id }: &TransactionListing| {
            json!({
                "transactional_id": transactional_id, "state": state, "producer_id": producer_id,
            })
        };
        return Ok(write_json(output, &found.iter().map(each).collect())?);
    }
    let rows = found.iter().map(|it| [it.transactional_id.clone(), it.state.clone(), it.producer_id.to_string()]);
    Ok(write_table(output, ["ID", "STATE", "PRODUCER"], rows)?)
}

async fn describe(admin: &Admin, id: &str, format: Format, output: &mut Output) -> Result<()> {
    let transaction = admin.describe_transaction(id).await?;
    let coordinator = admin.find_transaction_coordinator(id).await?;
    let rows = first_offsets(admin, &transaction).await?;
    let Transaction { state, producer_id, producer_epoch, timeout_ms, started_at_ms, .. } = &transaction;
    if format == Format::Json {
        let partitions: Value = rows
            .iter()
            .map(|(at, first)| json!({ "topic": &*at.topic, "partition": at.partition, "first_offset": first }))
            .collect();
        let described = json!({
            "transactional_id": id, "state": state, "producer_id": producer_id, "producer_epoch": producer_epoch,
            "coordinator": coordinator, "timeout_ms": timeout_ms, "started_at_ms": started_at_ms,
            "partitions": partitions,
        });
        return Ok(write_json(output, &described)?);
    }
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
    let age = started_at_ms.map(|at| format!(", begun {} ms ago", now_ms.saturating_sub(at).max(0)));
    let producer = format!("producer {producer_id}, epoch {producer_epoch}, coordinator {coordinator}");
    let line = format!("{id}: {state}{}, timeout {timeout_ms} ms, {producer}", age.unwrap_or_default());
    writeln!(output, "{}", printable(&line))?;
    if !rows.is_empty() {
        let rows = rows.iter().map(|(at, first)| [at.topic.to_string(), at.partition.to_string(), or_dash(*first)]);
        writeln!(output)?;
        write_table(output, ["TOPIC", "PARTITION", "FIRST OFFSET"], rows)?;
    }
    Ok(())
}

/// None where the transaction has no open records, or the leader is away or will not tell.
async fn first_offsets(admin: &Admin, transaction: &Transaction) -> Result<Vec<(TopicPartition, Option<Offset>)>> {
    let (topics, mut rows) = (admin.list_topics().await?, Vec::new());
    for at in &transaction.partitions {
        let mut states = topics.iter().filter(|topic| topic.name == *at.topic).flat_map(|topic| &topic.partitions);
        let is_online = states.any(|it| it.index == at.partition && it.leader != millrace_client::BrokerId::NONE);
        let producers = if is_online { admin.describe_producers(&at.topic, at.partition).await.ok() } else { None };
        let own = producers.into_iter().flatten().find(|it| it.producer_id == transaction.producer_id);
        rows.push((at.clone(), own.map(|it| it.transaction_start).filter(|first| *first != Offset::NONE)));
    }
    Ok(rows)
}
