//! How a group's leader shares out the partitions.

mod sticky;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;
use millrace_wire::consumer_protocol::{CooperativeUserData, NO_GENERATION, StickyUserData, Subscription};
use millrace_wire::group::JoinedMember;

use super::partitions::{self, Partitions, TopicPartition};
use crate::Error;

/// A way to share partitions among a group's members. Each has the name, and works with, its namesake in Kafka's clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignor {
    /// Each topic is cut into runs, so a member gets the same partitions of topics of the same size.
    Range,
    /// The partitions of all topics are dealt out in turn.
    RoundRobin,
    /// As even as the subscriptions allow, and then with as few moves as possible.
    Sticky,
    /// As `Sticky`, and members go on consuming the partitions that do not move.
    CooperativeSticky,
}

/// How many partitions each topic has.
pub(super) type Sizes = BTreeMap<Arc<str>, usize>;

/// A member as its leader sees it.
#[derive(Clone, Debug, Default)]
pub(super) struct Candidate {
    pub member_id: String,
    instance_id: Option<String>,
    pub topics: BTreeSet<String>,
    /// What it was last given, and in which generation.
    claims: Partitions,
    generation: i32,
}

impl Assignor {
    pub const ALL: [Self; 4] = [Self::Range, Self::RoundRobin, Self::Sticky, Self::CooperativeSticky];

    pub fn name(self) -> &'static str {
        match self {
            Self::Range => "range",
            Self::RoundRobin => "roundrobin",
            Self::Sticky => "sticky",
            Self::CooperativeSticky => "cooperative-sticky",
        }
    }

    /// What a member tells the leader. It still consumes `owned`, and was given `previous` in `generation`.
    pub(super) fn subscription(
        self,
        topics: &[String],
        owned: &Partitions,
        previous: &Partitions,
        generation: i32,
    ) -> Bytes {
        let user_data = match self {
            Self::Range | Self::RoundRobin => None,
            Self::Sticky => Some(StickyUserData { previous: partitions::to_wire(previous), generation }.encode()),
            Self::CooperativeSticky => Some(CooperativeUserData { generation }.encode()),
        };
        Subscription { topics: topics.to_vec(), user_data, owned: partitions::to_wire(owned), generation, rack: None }
            .encode()
    }

    /// The members in Java's order: static ones first, by instance id, so that their restarts change nothing.
    pub(super) fn candidates(self, members: &[JoinedMember]) -> Vec<Candidate> {
        let mut candidates: Vec<_> = members.iter().map(|member| self.candidate(member)).collect();
        candidates.sort_by_cached_key(|it| {
            let name = it.instance_id.as_ref().unwrap_or(&it.member_id);
            (it.instance_id.is_none(), name.encode_utf16().collect::<Vec<_>>())
        });
        candidates
    }

    /// One whose subscription cannot be read gets nothing, and does not hold up the rest.
    fn candidate(self, JoinedMember { member_id, instance_id, subscription }: &JoinedMember) -> Candidate {
        let Subscription { topics, user_data, owned, generation, .. } = Subscription::decode(subscription)
            .inspect_err(|fault| tracing::warn!("cannot read the subscription of member {member_id:?}: {fault}"))
            .unwrap_or_default();
        let user_data = user_data.unwrap_or_default();
        let (claims, generation) = match self {
            Self::Sticky => {
                let StickyUserData { previous, generation } = StickyUserData::decode(&user_data).unwrap_or_default();
                (previous, generation)
            }
            Self::CooperativeSticky if generation == NO_GENERATION => {
                (owned, CooperativeUserData::decode(&user_data).unwrap_or_default().generation)
            }
            _ => (owned, generation),
        };
        let (member_id, instance_id, claims) = (member_id.clone(), instance_id.clone(), partitions::from_wire(claims));
        Candidate { member_id, instance_id, topics: topics.into_iter().collect(), claims, generation }
    }

    /// Each member's partitions, in the members' order.
    pub(super) fn assign(self, members: &[Candidate], sizes: &Sizes) -> Vec<Partitions> {
        match self {
            Self::Range => range(members, sizes),
            Self::RoundRobin => round_robin(members, sizes),
            Self::Sticky => sticky::assign(members, sizes),
            Self::CooperativeSticky => sticky::assign_cooperatively(members, sizes),
        }
    }
}

impl fmt::Display for Assignor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Assignor {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|it| it.name() == name.replace("round-robin", "roundrobin"));
        found.ok_or_else(|| Error::Invalid(format!("{name:?} is none of {}", Self::ALL.map(Self::name).join(", "))))
    }
}

/// The places of a topic's subscribers among `members`.
fn subscribers(members: &[Candidate], topic: &str) -> Vec<usize> {
    (0..members.len()).filter(|&place| members[place].topics.contains(topic)).collect()
}

fn partitions_of(topic: &Arc<str>, size: usize) -> impl Iterator<Item = TopicPartition> {
    (0..size as i32).map(|partition| TopicPartition { topic: topic.clone(), partition })
}

fn range(members: &[Candidate], sizes: &Sizes) -> Vec<Partitions> {
    let mut shares = vec![Partitions::new(); members.len()];
    for (topic, &size) in sizes {
        let (takers, mut rest) = (subscribers(members, topic), partitions_of(topic, size));
        for (rank, &taker) in takers.iter().enumerate() {
            shares[taker].extend(rest.by_ref().take(size / takers.len() + usize::from(rank < size % takers.len())));
        }
    }
    shares
}

fn round_robin(members: &[Candidate], sizes: &Sizes) -> Vec<Partitions> {
    let mut shares = vec![Partitions::new(); members.len()];
    let mut turn = 0;
    for (topic, &size) in sizes {
        let takers = subscribers(members, topic);
        let passed = takers.partition_point(|&taker| taker < turn);
        for (partition, &taker) in partitions_of(topic, size).zip(takers.iter().cycle().skip(passed)) {
            shares[taker].insert(partition);
            turn = taker + 1;
        }
    }
    shares
}
