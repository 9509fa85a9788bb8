//! `millrace cluster health`: whether every partition is served and fully replicated, and the quorum is whole.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use millrace_client::{Admin, BrokerId, ClientConfig, ErrorCode};
use millrace_wire::PartitionState;
use millrace_wire::client::{MetadataResponse, QuorumStatusResponse};
use serde_json::json;
use tokio::time::timeout;

use crate::cli::client::{Format, Output, explain, write_json};
use crate::cli::moves::Partitions;
use crate::cli::table::{id_or_none, ids, some_of};

/// A quorum that takes longer to answer has no majority, since elections are over within a second.
const QUORUM_PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
struct Health {
    has_majority: bool,
    controller: Option<BrokerId>,
    brokers: usize,
    /// Those that vote or hold a replica.
    brokers_down: Vec<BrokerId>,
    voters: Vec<BrokerId>,
    /// New voters, and those with a new disk, that cannot vote yet.
    learners: Vec<BrokerId>,
    partitions: usize,
    offline: Vec<String>,
    below_min_isr: Vec<String>,
    under_replicated: Vec<String>,
    moving: Vec<String>,
    unclean_elections: u64,
}

/// Within `wait`, brokers that cannot be reached may only be starting.
pub async fn run(config: &ClientConfig, wait: Duration, format: Format, output: &mut Output) -> Result<()> {
    let began = Instant::now();
    let health = loop {
        let found = examine(config).await;
        if began.elapsed() >= wait || found.as_ref().is_ok_and(|health| health.problems().is_empty()) {
            break found?;
        }
        tokio::time::sleep(POLL).await;
    };
    let written = health.write(format, output);
    match &health.problems()[..] {
        [] => Ok(written?),
        problems => bail!("the cluster is not healthy: {}", problems.join("; ")),
    }
}

/// A broker without a majority answers from what it last knew, so the quorum is put to the test by a read.
async fn examine(config: &ClientConfig) -> Result<Health> {
    let admin = Admin::connect(config).await.map_err(explain)?;
    let read = timeout(QUORUM_PATIENCE, admin.quorum_read("/controller")).await.ok();
    let has_controller = matches!(read, Some(Ok(_)));
    let is_absent = read.and_then(Result::err).and_then(|error| error.code()) == Some(ErrorCode::RESOURCE_NOT_FOUND);
    let view = match timeout(QUORUM_PATIENCE, admin.metadata()).await {
        Ok(Ok(view)) => view,
        _ if has_controller => admin.metadata().await?,
        _ => MetadataResponse::default(),
    };
    let mut health = Health::of(&view, &admin.quorum_status().await?);
    health.has_majority = has_controller || is_absent;
    health.controller = health.controller.filter(|_| has_controller);
    Ok(health)
}

impl Health {
    fn of(view: &MetadataResponse, quorum: &QuorumStatusResponse) -> Self {
        let partitions = Partitions::of(view).0;
        let named = |wanted: fn(&PartitionState) -> bool| {
            let found = partitions.iter().filter(|(_, (_, state))| wanted(state));
            found.map(|((topic, index), _)| format!("{topic}-{index}")).collect()
        };
        let voters: Vec<_> = quorum.members.iter().filter(|it| !it.learner).map(|it| it.broker).collect();
        let is_up = |id: &BrokerId| view.brokers.iter().any(|broker| broker.id == *id);
        let needed = partitions.values().flat_map(|(_, state)| &state.replicas).chain(&voters);
        let down: std::collections::BTreeSet<_> = needed.copied().filter(|id| !is_up(id)).collect();
        Self {
            has_majority: true,
            controller: Some(view.controller).filter(is_up),
            brokers: view.brokers.len(),
            brokers_down: down.into_iter().collect(),
            partitions: partitions.len(),
            offline: named(|state| state.leader == BrokerId::NONE),
            below_min_isr: named(|state| state.leader != BrokerId::NONE && state.isr.len() < state.min_isr as usize),
            under_replicated: named(PartitionState::is_under_replicated),
            moving: named(PartitionState::is_moving),
            unclean_elections: view.unclean_elections,
            voters,
            learners: quorum.members.iter().filter(|it| it.learner).map(|it| it.broker).collect(),
        }
    }

    fn problems(&self) -> Vec<String> {
        let count = |what, names: &[String]| (!names.is_empty()).then(|| format!("partitions {what}: {}", names.len()));
        let problems = [
            (!self.has_majority).then(|| "the quorum has no majority, so the rest may be out of date".to_owned()),
            self.controller.is_none().then(|| "there is no controller".to_owned()),
            (!self.brokers_down.is_empty()).then(|| format!("brokers down: {}", ids(&self.brokers_down))),
            (!self.learners.is_empty()).then(|| format!("voters catching up: {}", ids(&self.learners))),
            count("offline", &self.offline),
            count("below min.insync.replicas", &self.below_min_isr),
            count("under-replicated", &self.under_replicated),
        ];
        problems.into_iter().flatten().collect()
    }

    fn write(&self, format: Format, output: &mut Output) -> io::Result<()> {
        let Self { has_majority, controller, brokers, brokers_down, voters, partitions, unclean_elections, .. } = self;
        let problems = self.problems();
        if format == Format::Json {
            let health = json!({
                "healthy": problems.is_empty(),
                "problems": problems,
                "controller": controller,
                "quorum": { "has_majority": has_majority, "voters": voters, "learners": self.learners },
                "brokers": { "up": brokers, "down": brokers_down },
                "partitions": {
                    "total": partitions,
                    "offline": self.offline,
                    "below_min_isr": self.below_min_isr,
                    "under_replicated": self.under_replicated,
                    "moving": self.moving,
                },
                "unclean_elections": unclean_elections,
            });
            return write_json(output, &health);
        }
        let count = |names: &[String]| match names.len() {
            0 => "0".to_owned(),
            count => format!("{count} ({})", some_of(names, 5, ", ")),
        };
        let down = if brokers_down.is_empty() { String::new() } else { format!(", down: {}", ids(brokers_down)) };
        let majority = if *has_majority { "has a majority" } else { "NO MAJORITY" };
        let learners =
            if self.learners.is_empty() { String::new() } else { format!("; catching up: {}", ids(&self.learners)) };
        let lines = [
            ("status", if problems.is_empty() { "healthy" } else { "NOT HEALTHY" }.to_owned()),
            ("controller", id_or_none(controller.unwrap_or(BrokerId::NONE))),
            ("quorum", format!("{majority} (voters {}{learners})", ids(voters))),
            ("brokers", format!("{brokers} up{down}")),
            ("partitions", partitions.to_string()),
            ("offline", count(&self.offline)),
            ("below min isr", count(&self.below_min_isr)),
            ("under-replicated", count(&self.under_replicated)),
            ("moving", count(&self.moving)),
            ("unclean elections", unclean_elections.to_string()),
        ];
        lines.iter().try_for_each(|(name, value)| writeln!(output, "{name:<18} {value}"))
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::client::QuorumMemberInfo;

    use super::*;

    #[test]
    fn a_voter_whose_new_disk_is_catching_up_is_a_problem() {
        let member = |raft_id, learner| QuorumMemberInfo { broker: BrokerId(2), raft_id, learner };
        let is_named = |members| {
            let health =
                Health::of(&MetadataResponse::default(), &QuorumStatusResponse { members, ..Default::default() });
            health.problems().contains(&"voters catching up: 2".to_owned())
        };
        assert!(is_named(vec![member(1, false), member(2, true)]));
        assert!(!is_named(vec![member(2, false)]));
    }
}
