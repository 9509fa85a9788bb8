//! What `cluster rebalance`, `broker decommission` and `topic replicate` share: a plan is made, shown and carried out.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use millrace_client::plan::{Goal, Host, Move, Placed, plan};
use millrace_client::{Admin, BrokerId, Logs};
use millrace_loadgen::units::show_bytes;
use millrace_wire::PartitionState;
use millrace_wire::admin::Election;
use millrace_wire::client::MetadataResponse;
use serde_json::{Value, json};

use super::client::{Format, Output, write_json};
use super::moves::{self, Pace, Partitions};
use super::table::{ids, write_table};
use crate::controller::is_internal;

/// What internal topics are raised to, where there are as many brokers.
const INTERNAL_COPIES: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    pace: Pace,

    /// Of the plan
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// `least_copies` is for every topic.
pub async fn rebalance(admin: &Admin, least_copies: usize, options: &Options, output: &mut Output) -> Result<()> {
    let view = admin.metadata().await?;
    let (hosts, mut placed) = survey(&view, &[])?;
    for placed in &mut placed {
        let internal = if is_internal(&placed.topic) { INTERNAL_COPIES.min(hosts.len()) } else { 0 };
        placed.copies = placed.copies.max(least_copies).max(internal);
    }
    carry_out(admin, &view, &placed, &plan(&hosts, &placed, Goal::Balance)?, options, output).await?;
    if options.dry_run || options.pace.no_wait {
        return Ok(());
    }
    moves::prefer_leaders(admin, Election { all: true, ..Default::default() }).await
}

pub async fn decommission(admin: &Admin, leaving: &[BrokerId], options: &Options, output: &mut Output) -> Result<()> {
    let mut view = admin.metadata().await?;
    let held = holders(&view);
    if let Some(id) = leaving.iter().find(|&&id| !held.contains(&id) && view.brokers.iter().all(|it| it.id != id)) {
        bail!("no broker with the id {id} is running or holds a replica");
    }
    // Topics that are created meanwhile may be placed on it.
    loop {
        let (hosts, placed) = survey(&view, leaving)?;
        carry_out(admin, &view, &placed, &plan(&hosts, &placed, Goal::Drain)?, options, output).await?;
        if options.dry_run || options.pace.no_wait {
            return Ok(());
        }
        view = admin.metadata().await?;
        if holders(&view).iter().all(|id| !leaving.contains(id)) {
            break;
        }
    }
    let members = admin.quorum_status().await?.members;
    for id in leaving {
        if members.iter().any(|member| member.broker == *id) {
            tracing::info!("broker {id} holds no replica, but still votes: remove it from the quorum, then stop it");
        } else {
            tracing::info!("broker {id} holds no replica. Stop it, or new topics will be placed on it");
        }
    }
    Ok(())
}

pub async fn replicate(
    admin: &Admin,
    topic: &str,
    copies: usize,
    options: &Options,
    output: &mut Output,
) -> Result<()> {
    admin.describe_topic(topic).await?;
    let view = admin.metadata().await?;
    let (hosts, mut placed) = survey(&view, &[])?;
    placed.iter_mut().filter(|placed| placed.topic == topic).for_each(|placed| placed.copies = copies);
    let mut moves = plan(&hosts, &placed, Goal::Drain)?;
    moves.retain(|it| it.topic == topic);
    carry_out(admin, &view, &placed, &moves, options, output).await
}

fn holders(view: &MetadataResponse) -> BTreeSet<BrokerId> {
    view.topics.iter().flat_map(|topic| &topic.partitions).flat_map(|state| &state.replicas).copied().collect()
}

/// Partitions that are moving count as if they had arrived.
fn survey(view: &MetadataResponse, leaving: &[BrokerId]) -> Result<(Vec<Host>, Vec<Placed>)> {
    let is_up = |id| view.brokers.iter().any(|broker| broker.id == id && !broker.shutting_down);
    let place = |(&(topic, partition), (_, state)): (&(&str, i32), &(_, &PartitionState))| Placed {
        topic: topic.to_owned(),
        partition,
        replicas: state.target().to_vec(),
        copies: state.target().len(),
    };
    let placed: Vec<_> = Partitions::of(view).0.iter().map(place).collect();
    // Or a restart would be taken for a departure, and everything on that broker copied.
    if let Some(id) = placed.iter().flat_map(|it| &it.replicas).find(|&&id| !is_up(id) && !leaving.contains(&id)) {
        bail!("broker {id} holds replicas and is down: start it, or name it to `millrace broker decommission`");
    }
    let hosts = view.brokers.iter().filter(|it| it.holds_partitions && is_up(it.id) && !leaving.contains(&it.id));
    Ok((hosts.map(|broker| Host { id: broker.id, rack: broker.rack.clone() }).collect(), placed))
}

async fn carry_out(
    admin: &Admin,
    view: &MetadataResponse,
    placed: &[Placed],
    moves: &[Move],
    options: &Options,
    output: &mut Output,
) -> Result<()> {
    let partitions = Partitions::of(view);
    for it @ Move { topic, partition, .. } in moves.iter().filter(|it| it.added().next().is_some()) {
        ensure!(
            partitions.get(it).is_some_and(|(_, state)| state.leader != BrokerId::NONE),
            "{topic}-{partition} has no leader to copy it from: start a replica that was in sync, elect another with \
             `millrace partition elect --unclean`, or delete the topic"
        );
    }
    let shown = show(placed, moves, &partitions, &admin.logs(&view.brokers).await, options.format, output);
    // A reader that has left, such as `head`, must not pass for a plan that has been carried out.
    if let Err(error) = shown.and_then(|()| output.flush())
        && (options.dry_run || error.kind() != io::ErrorKind::BrokenPipe)
    {
        return Err(error.into());
    }
    if options.dry_run { Ok(()) } else { moves::run(admin, moves, &partitions.under_way(), &options.pace).await }
}

fn show(
    placed: &[Placed],
    moves: &[Move],
    partitions: &Partitions,
    logs: &Logs,
    format: Format,
    output: &mut Output,
) -> io::Result<()> {
    let loads = loads(placed, moves);
    let bytes = |it: &Move| partitions.copied(it, logs).1;
    if format == Format::Json {
        let moves = moves.iter().map(|it @ Move { topic, partition, from, to }| {
            json!({ "topic": topic, "partition": partition, "from": from, "to": to, "bytes": bytes(it) })
        });
        let change = |[before, after]: [usize; 2]| json!({ "before": before, "after": after });
        let brokers = loads
            .iter()
            .map(|(id, it)| json!({ "id": id, "replicas": change(it.replicas), "leaders": change(it.leaders) }));
        return write_json(
            output,
            &json!({ "moves": moves.collect::<Value>(), "brokers": brokers.collect::<Value>() }),
        );
    }
    if moves.is_empty() {
        return writeln!(output, "nothing to move");
    }
    let row = |it @ Move { topic, partition, from, to }: &Move| {
        let copy = if it.added().next().is_some() { show_bytes(bytes(it)) } else { "-".into() };
        [format!("{topic}-{partition}"), ids(from), ids(to), copy]
    };
    write_table(output, ["partition", "from", "to", "copy"], moves.iter().map(row))?;
    writeln!(output)?;
    let change = |[before, after]: [usize; 2]| format!("{before} -> {after}");
    let rows = loads.iter().map(|(id, load)| [id.to_string(), change(load.replicas), change(load.leaders)]);
    write_table(output, ["broker", "replicas", "leaders"], rows)?;
    let copies: usize = moves.iter().map(|it| it.added().count()).sum();
    let bytes = show_bytes(moves.iter().map(bytes).sum());
    writeln!(output, "\npartitions to change: {}; replicas to copy: {copies} ({bytes})", moves.len())
}

/// Before the moves and after them.
#[derive(Default)]
struct Load {
    replicas: [usize; 2],
    leaders: [usize; 2],
}

fn loads(placed: &[Placed], moves: &[Move]) -> BTreeMap<BrokerId, Load> {
    let targets: BTreeMap<_, _> = moves.iter().map(|it| ((&it.topic, it.partition), &it.to)).collect();
    let mut loads = BTreeMap::<_, Load>::new();
    for Placed { topic, partition, replicas, .. } in placed {
        for (time, replicas) in [replicas, targets.get(&(topic, *partition)).unwrap_or(&replicas)].iter().enumerate() {
            for (rank, &id) in replicas.iter().enumerate() {
                let load = loads.entry(id).or_default();
                load.replicas[time] += 1;
                load.leaders[time] += usize::from(rank == 0);
            }
        }
    }
    loads
}
