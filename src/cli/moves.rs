//! Starts moves of replicas and follows them. The controller carries them out, so they outlive the command.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use millrace_client::plan::Move;
use millrace_client::{Admin, BrokerId, ErrorCode, Logs, Owner};
use millrace_loadgen::units::{self, show_bytes};
use millrace_wire::admin::{AdminResult, Election, NamedPartition, Reassignment};
use millrace_wire::client::MetadataResponse;
use millrace_wire::{PartitionId, PartitionState, Revision};

use super::settings::edit;
use super::table::some_of;

const THROTTLE: &str = "leader.replication.throttled.rate";
const POLL: Duration = Duration::from_millis(250);
/// How often progress is reported where a line cannot be redrawn.
const LOG_INTERVAL: Duration = Duration::from_secs(5);
const BAR_WIDTH: usize = 30;

#[derive(clap::Args)]
pub struct Pace {
    /// Limit what each broker sends to new replicas, as in 50MB, until the moves are complete
    #[arg(long, value_name = "BYTES_PER_S", value_parser = parse_rate)]
    throttle: Option<u64>,

    /// Return once the moves have begun. A throttle then stays set
    #[arg(long)]
    pub no_wait: bool,
}

fn parse_rate(text: &str) -> Result<u64> {
    let rate = units::bytes(text.trim_end_matches("/s"))?;
    ensure!(rate > 0, "nothing would ever be copied");
    Ok(rate)
}

/// Every partition, by topic and index.
pub struct Partitions<'a>(pub BTreeMap<(&'a str, i32), (PartitionId, &'a PartitionState)>);

impl<'a> Partitions<'a> {
    pub fn of(view: &'a MetadataResponse) -> Self {
        let entries = view.topics.iter().flat_map(|topic| {
            let id = |index| PartitionId { topic: topic.id, index };
            topic.partitions.iter().map(move |state| ((topic.name.as_str(), state.index), (id(state.index), state)))
        });
        Self(entries.collect())
    }

    pub fn get(&self, it: &Move) -> Option<(PartitionId, &'a PartitionState)> {
        self.0.get(&(it.topic.as_str(), it.partition)).copied()
    }

    pub fn under_way(&self) -> Vec<Move> {
        let moving = self.0.iter().filter(|(_, (_, state))| state.is_moving());
        let to_move = |(&(topic, partition), &(_, state)): (&(&str, i32), &(_, &PartitionState))| Move {
            topic: topic.to_owned(),
            partition,
            from: state.replicas.iter().copied().filter(|id| !state.adding.contains(id)).collect(),
            to: state.target().to_vec(),
        };
        moving.map(to_move).collect()
    }

    /// The bytes that a move's new replicas have, and those that they need in all.
    pub fn copied(&self, it: &Move, logs: &Logs) -> (u64, u64) {
        let Some((id, state)) = self.get(it) else { return (0, 0) };
        let size = |broker| logs.get(broker, id).map_or(0, |log| log.size_bytes);
        let whole = size(state.leader);
        let has = |broker: BrokerId| if state.isr.contains(&broker) { whole } else { size(broker).min(whole) };
        (it.added().map(has).sum(), whole * it.added().count() as u64)
    }
}

/// Fails with the reasons, if any item was refused.
pub fn check(results: &[AdminResult]) -> Result<()> {
    let refusal = |it: &AdminResult| Some(format!("{}-{}: {}", it.topic, it.index, it.outcome().err()?));
    let refusals: Vec<_> = results.iter().filter_map(refusal).collect();
    ensure!(refusals.is_empty(), "{}", some_of(&refusals, 10, "\n"));
    Ok(())
}

/// Begins `moves` unless one of them is impossible, and waits for them and for those of `begun`.
pub async fn run(admin: &Admin, moves: &[Move], begun: &[Move], pace: &Pace) -> Result<()> {
    let to_wire = |it: &Move| Reassignment {
        topic: it.topic.clone(),
        index: it.partition,
        replicas: it.to.clone(),
        cancel: false,
    };
    let asked: Vec<_> = moves.iter().map(to_wire).collect();
    check(&admin.reassign(&asked, true).await?.results)?;

    let (throttle, earlier) = (pace.throttle.map(|rate| rate.to_string()), cluster_throttle(admin).await?);
    if throttle.is_some() {
        admin.alter_settings(Owner::Cluster, vec![edit(THROTTLE, throttle.clone())]).await?;
        tracing::info!(
            "unless this command waits to the end, lift the throttle with: millrace cluster alter --unset {THROTTLE}"
        );
    }
    let response = admin.reassign(&asked, false).await?;
    check(&response.results)?;
    if pace.no_wait {
        return Ok(());
    }
    // A new move takes the place of an earlier one.
    let awaited: BTreeMap<_, _> = begun.iter().chain(moves).map(|it| ((&it.topic, it.partition), it)).collect();
    let awaited: Vec<_> = awaited.into_values().collect();
    let abandoned = follow(admin, &awaited, response.revision).await?;
    if throttle.is_some() && cluster_throttle(admin).await? == throttle {
        admin.alter_settings(Owner::Cluster, vec![edit(THROTTLE, earlier)]).await?;
    }
    if !abandoned.is_empty() {
        bail!("cancelled, replaced or deleted before its move was complete: {}", some_of(&abandoned, 10, ", "));
    }
    let partitions = awaited.iter().map(|it| NamedPartition { topic: it.topic.clone(), index: it.partition }).collect();
    prefer_leaders(admin, Election { partitions, ..Default::default() }).await
}

/// A first replica that is out of sync is no failure: the controller gives it its turn later.
pub async fn prefer_leaders(admin: &Admin, election: Election) -> Result<()> {
    let mut results = admin.elect(election).await?;
    results.retain(|result| result.code != ErrorCode::ELECTION_NOT_NEEDED);
    if let Err(refusals) = check(&results) {
        refusals.to_string().lines().for_each(|refusal| tracing::warn!("keeping a leader for now: {refusal}"));
    }
    Ok(())
}

async fn cluster_throttle(admin: &Admin) -> Result<Option<String>> {
    Ok(admin.settings(Owner::Cluster).await?.into_iter().find(|it| it.name == THROTTLE).and_then(|it| it.value))
}

/// Waits until none is under way, and names those that did not end as they should.
async fn follow(admin: &Admin, moves: &[&Move], begun_at: Revision) -> Result<Vec<String>> {
    let mut bar = Bar { is_terminal: stderr().is_terminal(), logged_at: Instant::now() };
    loop {
        let view = admin.metadata().await?;
        if view.revision >= begun_at {
            let (partitions, logs) = (Partitions::of(&view), admin.logs(&view.brokers).await);
            let pending = moves.iter().filter(|it| partitions.get(it).is_some_and(|(_, state)| state.is_moving()));
            let pending = pending.count();
            let bytes = moves.iter().map(|it| partitions.copied(it, &logs));
            bar.show(moves.len() - pending, moves.len(), bytes.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1)));
            if pending == 0 {
                let failed = moves.iter().filter(|it| partitions.get(it).is_none_or(|(_, now)| now.replicas != it.to));
                return Ok(failed.map(|it| format!("{}-{}", it.topic, it.partition)).collect());
            }
        }
        tokio::time::sleep(POLL).await;
    }
}

struct Bar {
    is_terminal: bool,
    logged_at: Instant,
}

impl Bar {
    fn show(&mut self, ended: usize, moves: usize, (copied, bytes): (u64, u64)) {
        let is_last = ended == moves;
        if moves == 0 || !(self.is_terminal || is_last || self.logged_at.elapsed() >= LOG_INTERVAL) {
            return;
        }
        self.logged_at = Instant::now();
        let share = if bytes == 0 { ended as f64 / moves as f64 } else { copied as f64 / bytes as f64 };
        let bar = "#".repeat((share * BAR_WIDTH as f64) as usize);
        let (start, end) =
            (if self.is_terminal { "\r\x1b[K" } else { "" }, if self.is_terminal && !is_last { "" } else { "\n" });
        let (copied, bytes) = (show_bytes(copied), show_bytes(bytes));
        let line = format!("{start}[{bar:.<BAR_WIDTH$}] {ended} of {moves} partitions, {copied} of {bytes}{end}");
        let _ = stderr().write_all(line.as_bytes());
    }
}
