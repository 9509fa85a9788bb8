//! One round of a rebalance: join, share out the partitions if chosen to, and learn our own share.

use std::collections::BTreeSet;

use millrace_wire::client::MetadataRequest;
use millrace_wire::common::check_topic_name;
use millrace_wire::consumer_protocol::Assignment;
use millrace_wire::group::*;

use super::assignor::{Assignor, Sizes};
use super::interest::Basis;
use super::partitions::{self, Partitions};
use crate::Error;
use crate::cluster::Coordinator;

#[derive(Debug)]
pub(super) struct Round {
    /// Who we are now, which may have changed even if the round failed.
    pub member: Membership,
    pub outcome: Result<Outcome, Error>,
}

#[derive(Debug)]
pub(super) enum Outcome {
    /// The coordinator has only given us an id.
    JoinAgain,
    /// With the basis if we lead.
    Assigned(Partitions, Option<Basis>),
}

pub(super) async fn run(coordinator: &Coordinator, request: JoinGroupRequest) -> Round {
    let mut member = request.member.clone();
    let outcome = join_and_sync(coordinator, request, &mut member).await;
    Round { member, outcome }
}

async fn join_and_sync(
    coordinator: &Coordinator,
    request: JoinGroupRequest,
    member: &mut Membership,
) -> Result<Outcome, Error> {
    let joined: JoinGroupResponse = coordinator.attempt(request).await?;
    member.member_id.clone_from(&joined.member_id);
    if joined.member_id_required {
        return Ok(Outcome::JoinAgain);
    }
    member.generation = joined.generation;
    let (mut assignments, mut basis) = (Vec::new(), None);
    if joined.leader == joined.member_id {
        let (shares, seen) = share_out(coordinator, &joined).await?;
        (assignments, basis) = (if joined.skip_assignment { Vec::new() } else { shares }, Some(seen));
    }
    let (protocol_type, protocol) = (Some(joined.protocol_type), Some(joined.protocol));
    let request = SyncGroupRequest { member: member.clone(), protocol_type, protocol, assignments };
    let synced: SyncGroupResponse = coordinator.attempt(request).await?;
    let unreadable = |fault| Error::Invalid(format!("cannot read the assignment from the group's leader: {fault}"));
    let share = Assignment::decode(&synced.assignment).map_err(unreadable)?;
    Ok(Outcome::Assigned(partitions::from_wire(share.partitions), basis))
}

async fn share_out(
    coordinator: &Coordinator,
    joined: &JoinGroupResponse,
) -> Result<(Vec<MemberAssignment>, Basis), Error> {
    let assignor: Assignor = joined.protocol.parse()?;
    let members = assignor.candidates(&joined.members);
    let names: BTreeSet<_> = members.iter().flat_map(|member| &member.topics).collect();
    let topics: Vec<_> = names.into_iter().filter(|name| check_topic_name(name).is_ok()).cloned().collect();
    let request = MetadataRequest { topics, ..Default::default() };
    let metadata = coordinator.cluster.metadata(&request).await?;
    let basis = Basis::new(request.topics.into_iter(), &metadata);
    let sizes = basis.topics.iter().filter_map(|(name, shape)| Some((name.as_str().into(), shape.as_ref()?.1)));
    let shares = assignor.assign(&members, &Sizes::from_iter(sizes));
    let assignments = members.into_iter().zip(shares).map(|(member, share)| MemberAssignment {
        member_id: member.member_id,
        assignment: Assignment { partitions: partitions::to_wire(&share), user_data: None }.encode(),
    });
    Ok((assignments.collect(), basis))
}
