//! Chooses the broker that a fault hits.

use millrace_wire::client::MetadataResponse;
use millrace_wire::{BrokerId, PartitionState};

use crate::report::Victim;
use crate::workload::{FaultKind, Target};

pub(super) fn partitions(view: &MetadataResponse) -> impl Iterator<Item = &PartitionState> {
    view.topics.iter().flat_map(|topic| &topic.partitions)
}

/// A leader's fault takes the broker with the most other roles, and a follower's the one with the fewest.
pub(super) fn choose(
    target: Target,
    view: &MetadataResponse,
    raft_leader: BrokerId,
    already_hit: &[BrokerId],
) -> Option<Victim> {
    let candidates = view.brokers.iter().filter(|broker| !already_hit.contains(&broker.id)).filter_map(|broker| {
        let id = broker.id;
        let led = partitions(view).filter(|it| it.leader == id).count();
        let followed = partitions(view).filter(|it| it.leader != id && it.isr.contains(&id)).count();
        let (is_controller, leads_raft) = (view.controller == id, raft_leader == id);
        let offices = i64::from(is_controller) + i64::from(leads_raft);
        let rank = match target {
            Target::Leader if led > 0 => (offices, led as i64),
            Target::Follower if followed > 0 => (-offices, -(led as i64)),
            Target::Controller if is_controller => (0, 0),
            Target::Any => (0, -i64::from(id.0)),
            _ => return None,
        };
        let roles = [
            (led > 0, "partition leader"),
            (followed > 0, "follower"),
            (is_controller, "controller"),
            (leads_raft, "Raft leader"),
        ];
        let roles = roles.into_iter().filter(|(holds, _)| *holds).map(|(_, role)| role.to_owned()).collect();
        let address = broker.endpoint.to_string();
        let (partitions_led, partitions_followed, others) = (led, followed, Vec::new());
        Some((rank, Victim { broker: id.0, address, roles, partitions_led, partitions_followed, others }))
    });
    candidates.max_by_key(|(rank, _)| *rank).map(|(_, victim)| victim)
}

/// The brokers that a fault hits besides its victim. None if it needs one, and there is none.
pub(super) fn others(
    kind: FaultKind,
    victim: BrokerId,
    view: &MetadataResponse,
    raft_leader: BrokerId,
    already_hit: &[BrokerId],
) -> Option<Vec<BrokerId>> {
    let ids = view.brokers.iter().map(|broker| broker.id);
    match kind {
        FaultKind::KillAll => Some(ids.filter(|&id| id != victim).collect()),
        FaultKind::CutLink => {
            let feeds_victim =
                |id| id != victim && partitions(view).any(|it| it.leader == id && it.isr.contains(&victim));
            let spared: Vec<_> = ids.filter(|&id| !feeds_victim(id) || already_hit.contains(&id)).collect();
            choose(Target::Leader, view, raft_leader, &spared).map(|leader| vec![BrokerId(leader.broker)])
        }
        _ => Some(Vec::new()),
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::TopicState;
    use millrace_wire::client::BrokerInfo;

    use super::*;

    /// Each partition is its ISR, with the leader first.
    fn view(isrs: &[&[i32]], controller: i32) -> MetadataResponse {
        let state = |isr: &&[i32]| PartitionState {
            leader: BrokerId(isr[0]),
            isr: isr.iter().copied().map(BrokerId).collect(),
            ..PartitionState::default()
        };
        MetadataResponse {
            controller: BrokerId(controller),
            brokers: (0..3).map(|id| BrokerInfo { id: BrokerId(id), ..BrokerInfo::default() }).collect(),
            topics: vec![TopicState { partitions: isrs.iter().map(state).collect(), ..TopicState::default() }],
            ..MetadataResponse::default()
        }
    }

    fn pick(target: Target, isrs: &[&[i32]], controller: i32, raft_leader: i32, hit: &[BrokerId]) -> Option<Victim> {
        choose(target, &view(isrs, controller), BrokerId(raft_leader), hit)
    }

    const SPREAD: &[&[i32]] = &[&[0, 1, 2], &[1, 2, 0], &[2, 0, 1]];

    #[test]
    fn a_leaders_fault_takes_the_worst_case_and_a_followers_the_plainest() {
        let victim = pick(Target::Leader, SPREAD, 1, 1, &[]).unwrap();
        assert_eq!(victim.roles, ["partition leader", "follower", "controller", "Raft leader"]);
        assert_eq!((victim.broker, victim.partitions_led, victim.partitions_followed), (1, 1, 2));
        assert_eq!(pick(Target::Follower, SPREAD, 2, 1, &[]).unwrap().broker, 0);
        assert_eq!(pick(Target::Controller, SPREAD, 0, 1, &[]).unwrap().broker, 0);
    }

    #[test]
    fn a_cut_link_leads_to_a_broker_that_the_victim_follows() {
        let far_end = |isrs, hit| others(FaultKind::CutLink, BrokerId(0), &view(isrs, 2), BrokerId(2), hit);
        assert_eq!(far_end(SPREAD, &[]), Some(vec![BrokerId(2)]));
        assert_eq!(far_end(&[&[1, 0], &[2, 1]], &[]), Some(vec![BrokerId(1)]));
        assert_eq!(far_end(&[&[1, 0], &[2, 1]], &[BrokerId(1)]), None);
    }

    #[test]
    fn the_victim_must_hold_the_role_and_be_unharmed() {
        assert_eq!(pick(Target::Leader, &[&[0, 1, 2]], 1, 1, &[]).unwrap().broker, 0);
        assert_eq!(pick(Target::Follower, &[&[0], &[1]], 0, 0, &[]), None);
        assert_eq!(pick(Target::Controller, SPREAD, 0, 0, &[BrokerId(0)]), None);
    }
}
