//! Looking at groups, and changing them from outside.

use std::collections::BTreeMap;

use millrace_wire::consumer_protocol::{Assignment, Subscription};
use millrace_wire::group::*;
use millrace_wire::{BrokerId, ErrorCode};

use super::coordinator::{GroupMetadata, commit_by_name};
use super::partitions::{self, Offsets, Partitions};
use crate::cluster::Coordinator;
use crate::{Admin, Error, Isolation};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub id: String,
    /// Empty, PreparingRebalance, CompletingRebalance or Stable.
    pub state: String,
    pub generation: i32,
    /// `consumer`, or empty for a group that has only ever had offsets.
    pub protocol_type: String,
    pub assignor: String,
    pub members: Vec<GroupMember>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMember {
    pub member_id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    /// These two are known only in a stable group of consumers.
    pub topics: Vec<String>,
    pub partitions: Partitions,
}

impl Admin {
    /// Every group, in order of id. It fails rather than leave out those whose coordinator is away.
    pub async fn list_groups(&self) -> Result<Vec<GroupListing>, Error> {
        let ask_coordinators = |_| async move {
            let mut groups = BTreeMap::new();
            for broker in self.cluster.coordinators(OFFSETS_TOPIC).await? {
                let listed: ListGroupsResponse = self.ask_broker(&broker, ListGroupsRequest {}).await?;
                groups.extend(listed.groups.into_iter().map(|listing| (listing.group.clone(), listing)));
            }
            Ok(groups.into_values().collect())
        };
        self.cluster.retry(ask_coordinators).await
    }

    /// One that does not exist is `GROUP_ID_NOT_FOUND`.
    pub async fn describe_group(&self, group: &str) -> Result<Group, Error> {
        let check = |mut response: DescribeGroupsResponse| {
            let found = response.groups.pop().ok_or_else(unanswered)?;
            let code =
                if found.code.is_ok() && found.state == "Dead" { ErrorCode::GROUP_ID_NOT_FOUND } else { found.code };
            if code.is_ok() { Ok(found) } else { Err(code.because("cannot describe the group").into()) }
        };
        let request = DescribeGroupsRequest { groups: vec![group.into()] };
        let found = self.coordinator(group).call(request, check).await.map_err(|error| explain(error, group))?;
        let is_consumer = found.protocol_type == CONSUMER;
        let member = |member: MemberDescription| {
            let subscription = Subscription::decode(&member.subscription).ok().filter(|_| is_consumer);
            let assignment = Assignment::decode(&member.assignment).ok().filter(|_| is_consumer);
            GroupMember {
                member_id: member.member_id,
                instance_id: member.instance_id,
                client_id: member.client_id,
                host: member.client_host,
                topics: subscription.unwrap_or_default().topics,
                partitions: partitions::from_wire(assignment.unwrap_or_default().partitions),
            }
        };
        let GroupDescription { group: id, state, generation, protocol_type, protocol: assignor, members, .. } = found;
        Ok(Group { id, state, generation, protocol_type, assignor, members: members.into_iter().map(member).collect() })
    }

    /// The broker that coordinates the group, or would if it existed.
    pub async fn find_coordinator(&self, group: &str) -> Result<BrokerId, Error> {
        Ok(self.coordinator(group).find().await?.broker)
    }

    /// Every offset that the group has. Under `ReadCommitted` it waits for the transactions that have sent any.
    pub async fn committed_offsets(&self, group: &str) -> Result<Offsets, Error> {
        self.coordinator(group).committed(None, self.isolation == Isolation::ReadCommitted).await
    }

    /// Commits for a group that has no members, and makes it if there is none.
    pub async fn alter_offsets(&self, group: &str, offsets: Offsets) -> Result<(), Error> {
        let request = commit_by_name(&GroupMetadata::outside(group), &offsets)?;
        self.coordinator(group).commit(request).await.map_err(|error| explain(error, group))
    }

    /// Refused for a topic that a member subscribes to.
    pub async fn delete_offsets(&self, group: &str, wanted: &Partitions) -> Result<(), Error> {
        let request = OffsetDeleteRequest { group: group.into(), topics: partitions::to_request(wanted) };
        let OffsetDeleteResponse { topics } = self.coordinator(group).call(request, Ok).await?;
        partitions::check_codes(&topics, "delete")
    }

    /// Deletes a group that has no members, and its offsets.
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        self.describe_group(group).await?;
        let check = |response: DeleteGroupsResponse| match *response.codes.first().ok_or_else(unanswered)? {
            // It was there a moment ago, so an attempt whose answer was lost has deleted it.
            ErrorCode::NONE | ErrorCode::GROUP_ID_NOT_FOUND => Ok(()),
            code => Err(code.because("cannot delete the group").into()),
        };
        let request = DeleteGroupsRequest { groups: vec![group.into()] };
        self.coordinator(group).call(request, check).await.map_err(|error| explain(error, group))
    }

    fn coordinator(&self, group: &str) -> Coordinator {
        Coordinator::of_group(self.cluster.clone(), group)
    }
}

fn unanswered() -> Error {
    Error::Connection("a coordinator's answer leaves out the group".into())
}

fn explain(error: Error, group: &str) -> Error {
    match error.code() {
        Some(code @ ErrorCode::GROUP_ID_NOT_FOUND) => code.because(format!("group {group:?} does not exist")).into(),
        Some(code @ (ErrorCode::NON_EMPTY_GROUP | ErrorCode::UNKNOWN_MEMBER_ID | ErrorCode::REBALANCE_IN_PROGRESS)) => {
            code.because(format!("group {group:?} has members: stop them first")).into()
        }
        _ => error,
    }
}
