//! Groups: acknowledged commits stay, a partition has one owner in each generation, and only its owner commits.

use std::collections::BTreeMap;

use millrace::group::{Answer, Request};
use millrace_wire::client::Response;
use millrace_wire::group::{Membership, OffsetCommitRequest, PartitionOffset, SyncGroupRequest, TopicOffsets};
use millrace_wire::{LeaderEpoch, Offset};

use super::Floors;
use crate::sim::member::share_in;

/// A request's place among all that reached a coordinator: its leader epoch, then the order of arrival.
type Place = (LeaderEpoch, u64);

struct Asked {
    request: Request,
    place: Place,
    /// The session of the coordinator's broker had timed out when it arrived.
    has_timed_out: bool,
    /// It is a commit for a partition that had by then been handed to this other member.
    usurped: Option<Membership>,
}

#[derive(Default)]
struct Partition {
    /// Every commit that has reached a coordinator.
    offered: BTreeMap<Offset, Place>,
    /// The last that was acknowledged or shown.
    committed: Floors<Place>,
    /// By generation: an instance id, or else a member id.
    owners: BTreeMap<i32, String>,
    /// Who was last given it, and in which leader epoch.
    holder: Option<(LeaderEpoch, Membership)>,
}

/// Each group must use one topic only.
#[derive(Default)]
pub struct Groups {
    open: BTreeMap<u64, Asked>,
    arrivals: u64,
    partitions: BTreeMap<String, BTreeMap<i32, Partition>>,
    pub commits: u64,
    pub assignments: u64,
    /// Commits that came from a former owner.
    pub zombies: u64,
}

fn offsets(topics: &[TopicOffsets]) -> impl Iterator<Item = &PartitionOffset> {
    topics.iter().flat_map(|topic| &topic.partitions)
}

impl Groups {
    /// Of each partition's last commit that counts. They only rise.
    pub fn progress(&self) -> Vec<Option<Place>> {
        self.partitions.values().flat_map(BTreeMap::values).map(|it| it.committed.at(LeaderEpoch(i32::MAX))).collect()
    }

    pub fn observe_request(&mut self, token: u64, request: &Request, epoch: LeaderEpoch, has_timed_out: bool) {
        self.arrivals += 1;
        let (place, mut usurped) = ((epoch, self.arrivals), None);
        if let Request::Commit(OffsetCommitRequest { member, topics }) = request {
            for &PartitionOffset { index, offset, .. } in offsets(topics) {
                let partition = self.partition(&member.group, index);
                partition.offered.insert(offset, place);
                let is_later = |holder: &&Membership| holder.generation >= member.generation && *holder != member;
                usurped = usurped.or(partition.holder.as_ref().map(|(_, holder)| holder).filter(is_later).cloned());
            }
        }
        self.zombies += u64::from(usurped.is_some());
        self.open.insert(token, Asked { request: request.clone(), place, has_timed_out, usurped });
    }

    pub fn observe_answer(&mut self, token: u64, answer: &Answer) {
        let Some(Asked { request, place, has_timed_out, usurped }) = self.open.remove(&token) else { return };
        let Ok(response) = answer else { return };
        assert!(!has_timed_out, "a coordinator whose session has timed out answers {request:?}");
        match (&request, response) {
            (Request::Commit(OffsetCommitRequest { member, topics }), Response::OffsetCommit(response)) => {
                assert!(response.topics.iter().flat_map(|it| &it.partitions).all(|it| it.code.is_ok()), "{response:?}");
                assert!(usurped.is_none(), "{member:?} has overwritten the offset of {usurped:?}");
                for offset in offsets(topics) {
                    self.partition(&member.group, offset.index).committed.raise(place.0, place);
                    self.commits += 1;
                }
            }
            (Request::Fetch(fetch), Response::OffsetFetch(response)) => {
                self.observe_fetch(&fetch.group, place.0, &response.topics);
            }
            (Request::Sync(SyncGroupRequest { member, .. }), Response::SyncGroup(response)) => {
                share_in(&response.assignment).into_iter().for_each(|index| self.observe_owner(member, place.0, index));
            }
            _ => {}
        }
    }

    fn observe_fetch(&mut self, group: &str, epoch: LeaderEpoch, topics: &[TopicOffsets]) {
        for (index, Partition { offered, committed, .. }) in self.partitions.entry(group.to_owned()).or_default() {
            let offset = offsets(topics).find(|it| it.index == *index).map(|it| it.offset);
            let shown =
                offset.map(|offset| *offered.get(&offset).expect("a coordinator shows only what was committed"));
            assert!(
                shown >= committed.at(epoch),
                "the group {group:?} has lost a commit for partition {index}: epoch {epoch} shows {offset:?}"
            );
            shown.into_iter().for_each(|shown| committed.raise(epoch, shown));
        }
    }

    fn observe_owner(&mut self, member: &Membership, epoch: LeaderEpoch, index: i32) {
        let Membership { group, member_id, instance_id, generation } = member;
        self.assignments += 1;
        let Partition { owners, holder, .. } = self.partition(group, index);
        let name = instance_id.as_ref().unwrap_or(member_id);
        let first = owners.entry(*generation).or_insert_with(|| name.clone());
        assert_eq!(first, name, "the group {group:?} has two owners for partition {index} in generation {generation}");
        if holder.as_ref().is_none_or(|(then, holder)| (holder.generation, *then) <= (*generation, epoch)) {
            *holder = Some((epoch, member.clone()));
        }
    }

    fn partition(&mut self, group: &str, index: i32) -> &mut Partition {
        self.partitions.entry(group.to_owned()).or_default().entry(index).or_default()
    }
}
