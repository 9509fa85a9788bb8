//! `millrace partition`: move replicas, elect leaders, and delete the oldest records.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::ArgGroup;
use millrace_client::plan::Move;
use millrace_client::{Admin, BrokerId, ErrorCode, Offset, Position};
use millrace_loadgen::units::show_bytes;
use millrace_wire::admin::{Election, NamedPartition, Reassignment};
use serde_json::json;

use super::client::{Brokers, Format, Output, parse_broker, write_json};
use super::moves::{self, Pace, Partitions, check};
use super::table::{id_or_none, ids, write_table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Args)]
struct Selection {
    /// [default: every topic]
    topic: Option<String>,

    /// [default: every partition]
    partition: Option<i32>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Move a partition to other brokers, or list or cancel the moves under way
    #[command(group = ArgGroup::new("what").required(true))]
    Reassign {
        #[command(flatten)]
        selection: Selection,

        /// The brokers that are to hold it, the leader first. Their number may differ from before
        #[arg(long, group = "what", requires = "partition", value_name = "ID,...")]
        #[arg(value_delimiter = ',', value_parser = parse_broker)]
        to: Vec<BrokerId>,

        /// Go back to the replicas from before the move
        #[arg(long, group = "what", conflicts_with = "Pace")]
        cancel: bool,

        /// Print the moves under way, and how far each is
        #[arg(long, group = "what", conflicts_with = "Pace")]
        list: bool,

        #[command(flatten)]
        pace: Pace,

        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Make each partition's first replica its leader, and print the partitions that changed
    Elect {
        #[command(flatten)]
        selection: Selection,

        /// Instead give each partition that has no leader its most complete live replica. Acknowledged records may be lost
        #[arg(long)]
        unclean: bool,
    },
    /// Delete a partition's oldest records, and print where it now starts
    Trim {
        topic: String,
        partition: i32,

        /// The first offset to keep, or end to keep none
        #[arg(long, value_name = "OFFSET", value_parser = parse_cut)]
        before: Position,
    },
}

fn parse_cut(text: &str) -> Result<Position, String> {
    match text.parse() {
        Ok(offset @ 0..) => Ok(Position::Offset(Offset(offset))),
        _ if text.eq_ignore_ascii_case("end") => Ok(Position::End),
        _ => Err(format!("{text:?} is neither an offset nor end")),
    }
}

pub fn run(Args { brokers, action }: Args) -> Result<()> {
    brokers.administer(async |admin, output| match action {
        Action::Reassign { selection, list: true, format, .. } => list(admin, &selection, format, output).await,
        Action::Reassign { selection, cancel: true, .. } => cancel(admin, &selection, output).await,
        Action::Reassign { selection, to, pace, .. } => {
            let NamedPartition { topic, index } = selection.resolve(admin).await?.remove(0);
            let from = admin.describe_topic(&topic).await?.partitions.swap_remove(index as usize);
            let from = from.replicas.into_iter().filter(|id| !from.adding.contains(id)).collect();
            moves::run(admin, &[Move { topic, partition: index, from, to }], &[], &pace).await
        }
        Action::Elect { selection, unclean } => elect(admin, &selection, unclean, output).await,
        Action::Trim { topic, partition, before } => {
            let start = admin.delete_records(&topic, partition, before).await?;
            Ok(writeln!(output, "{topic}-{partition} starts at {start}")?)
        }
    })
}

impl Selection {
    /// Fails if it names something that does not exist. Empty stands for everything.
    async fn resolve(&self, admin: &Admin) -> Result<Vec<NamedPartition>> {
        let Some(topic) = &self.topic else { return Ok(Vec::new()) };
        let count = admin.describe_topic(topic).await?.partitions.len() as i32;
        if let Some(index) = self.partition {
            ensure!((0..count).contains(&index), "{topic} has no partition {index}: it has {count}, numbered from 0");
        }
        let indexes = self.partition.map_or(0..count, |index| index..index + 1);
        Ok(indexes.map(|index| NamedPartition { topic: topic.clone(), index }).collect())
    }

    async fn under_way(&self, admin: &Admin, partitions: &Partitions<'_>) -> Result<Vec<Move>> {
        self.resolve(admin).await?;
        let mut moves = partitions.under_way();
        moves.retain(|it| self.topic.as_ref().is_none_or(|topic| *topic == it.topic));
        moves.retain(|it| self.partition.is_none_or(|partition| partition == it.partition));
        Ok(moves)
    }
}

async fn list(admin: &Admin, selection: &Selection, format: Format, output: &mut Output) -> Result<()> {
    let view = admin.metadata().await?;
    let (partitions, logs) = (Partitions::of(&view), admin.logs(&view.brokers).await);
    let moves = selection.under_way(admin, &partitions).await?;
    let progress = moves.iter().map(|it| {
        let isr = partitions.get(it).map_or(&[][..], |(_, state)| &state.isr);
        let awaited: Vec<_> = it.to.iter().copied().filter(|id| !isr.contains(id)).collect();
        (it, awaited, partitions.copied(it, &logs))
    });
    if format == Format::Json {
        let entries = progress.map(|(Move { topic, partition, from, to }, awaited, (copied, bytes))| {
            json!({
                "topic": topic, "partition": partition, "from": from, "to": to,
                "waiting_for": awaited, "copied_bytes": copied, "bytes": bytes,
            })
        });
        return Ok(write_json(output, &entries.collect())?);
    }
    let rows = progress.map(|(Move { topic, partition, from, to }, awaited, (copied, bytes))| {
        let copied = format!("{} of {}", show_bytes(copied), show_bytes(bytes));
        [format!("{topic}-{partition}"), ids(from), ids(to), ids(&awaited), copied]
    });
    Ok(write_table(output, ["partition", "from", "to", "waiting for", "copied"], rows)?)
}

async fn cancel(admin: &Admin, selection: &Selection, output: &mut Output) -> Result<()> {
    let view = admin.metadata().await?;
    let moves = selection.under_way(admin, &Partitions::of(&view)).await?;
    ensure!(!moves.is_empty(), "no such move is under way");
    let undo = |it: Move| Reassignment { topic: it.topic, index: it.partition, replicas: Vec::new(), cancel: true };
    let results = admin.reassign(&moves.into_iter().map(undo).collect::<Vec<_>>(), false).await?.results;
    for result in results.iter().filter(|result| result.code.is_ok()) {
        writeln!(output, "{}-{} cancelled", result.topic, result.index)?;
    }
    check(&results)
}

async fn elect(admin: &Admin, selection: &Selection, unclean: bool, output: &mut Output) -> Result<()> {
    let partitions = selection.resolve(admin).await?;
    let mut results = admin.elect(Election { unclean, all: partitions.is_empty(), partitions }).await?;
    results.retain(|result| result.code != ErrorCode::ELECTION_NOT_NEEDED);
    let view = admin.metadata().await?;
    let partitions = Partitions::of(&view);
    for result in results.iter().filter(|result| result.code.is_ok()) {
        if let Some((_, state)) = partitions.0.get(&(result.topic.as_str(), result.index)) {
            writeln!(output, "{}-{} leader {}", result.topic, result.index, id_or_none(state.leader))?;
        }
    }
    check(&results)
}
