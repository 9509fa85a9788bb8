//! Transactional offsets and markers on their way to a group coordinator.
//!
//! The log refuses some of them, and a coordinator undoes nothing. So each waits here until the log has all that the
//! coordinator wrote before, is checked as the log will check it, and is only then let in.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use millrace_wire::group::{OFFSETS_TOPIC, PartitionOffset};
use millrace_wire::peer::VerifyCall;
use millrace_wire::txn::{Transactor, TxnOffsetCommitRequest};
use millrace_wire::{ErrorCode, PartitionId, Refusal};

use super::{Courier, Surroundings};
use crate::coordination::{Answer, Token};
use crate::group;
use crate::replication::{Ending, Guard, ReplicaLog};

/// Of offsets. Markers are few, and nothing could finish without them.
const MAX_WAITING_BYTES: usize = 16 << 20;
const REQUEST_BYTES: usize = 512;

pub(super) struct Gate {
    partition: PartitionId,
    /// Offsets whose transaction's coordinator is being asked.
    pub courier: Courier<(Staging, Guard)>,
    ready: VecDeque<Entrant>,
    refused: VecDeque<(Token, Answer)>,
    waiting_bytes: usize,
}

enum Entrant {
    Offsets(Staging, Guard),
    Marker(Token, Ending),
}

pub(super) struct Staging {
    token: Token,
    request: TxnOffsetCommitRequest,
    adds: bool,
    deadline: Instant,
    bytes: usize,
}

fn unavailable(cause: impl Into<String>) -> Refusal {
    ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause)
}

fn weigh(TxnOffsetCommitRequest { producer, member, topics }: &TxnOffsetCommitRequest) -> usize {
    let partition = |it: &PartitionOffset| size_of_val(it) + it.metadata.len();
    let topics =
        topics.iter().map(|it| size_of_val(it) + it.topic.len() + it.partitions.iter().map(partition).sum::<usize>());
    let member = member.group.len() + member.member_id.len() + member.instance_id.as_ref().map_or(0, String::len);
    REQUEST_BYTES + producer.transactional_id.len() + member + topics.sum::<usize>()
}

impl Gate {
    pub fn new(partition: PartitionId, courier: Courier<(Staging, Guard)>) -> Self {
        Self { partition, courier, ready: VecDeque::new(), refused: VecDeque::new(), waiting_bytes: 0 }
    }

    pub fn handle_marker(&mut self, token: Token, ending: Ending) {
        self.ready.push_back(Entrant::Marker(token, ending));
    }

    pub fn handle_offsets<L: ReplicaLog>(
        &mut self,
        token: Token,
        request: TxnOffsetCommitRequest,
        adds: bool,
        around: &Surroundings<L>,
    ) {
        if self.waiting_bytes > MAX_WAITING_BYTES {
            return self.refused.push_back((token, Err(unavailable("too many transactions wait to be verified"))));
        }
        let (deadline, bytes) = (around.now.instant + around.config.groups.commit_timeout, weigh(&request));
        self.waiting_bytes += bytes;
        self.verify(Staging { token, request, adds, deadline, bytes }, around);
    }

    fn verify<L: ReplicaLog>(&mut self, staging: Staging, around: &Surroundings<L>) {
        let Transactor { ref transactional_id, producer_id, producer_epoch } = staging.request.producer;
        match around.replicas.guard(self.partition, producer_id, producer_epoch) {
            Ok(guard) if guard.is_open() => self.ready.push_back(Entrant::Offsets(staging, guard)),
            Ok(guard) => {
                let (transactional_id, topic) = (transactional_id.clone(), OFFSETS_TOPIC.to_owned());
                let (partition, add, deadline) = (self.partition, staging.adds, Some(staging.deadline));
                let call = VerifyCall { transactional_id, producer_id, producer_epoch, topic, partition, add };
                self.courier.send((staging, guard), call.into(), deadline, around.metadata, around.now.instant);
            }
            Err(refusal) => self.refuse(&staging, refusal),
        }
    }

    /// What concerns the other coordinator must not send the client in search of this one.
    fn refuse(&mut self, staging: &Staging, Refusal { code, message }: Refusal) {
        let code = match code {
            ErrorCode::PRODUCER_FENCED => ErrorCode::INVALID_PRODUCER_EPOCH,
            _ if code.is_retriable() => ErrorCode::COORDINATOR_NOT_AVAILABLE,
            _ => code,
        };
        self.waiting_bytes -= staging.bytes;
        self.refused.push_back((staging.token, Err(code.because(message))));
    }

    pub fn advance<L>(&mut self, around: &Surroundings<L>) {
        self.courier.advance(around.metadata, around.now.instant);
        while let Some(((staging, guard), outcome)) = self.courier.poll_outcome() {
            match outcome {
                Ok(()) => self.ready.push_back(Entrant::Offsets(staging, guard)),
                Err(refusal) => self.refuse(&staging, refusal),
            }
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Lets in one of each producer, since the next must be checked against the log with that one in it.
    pub fn admit<L: ReplicaLog>(&mut self, groups: &mut group::Coordinator, around: &Surroundings<L>) {
        let mut seen = BTreeSet::new();
        for entrant in std::mem::take(&mut self.ready) {
            let producer = match &entrant {
                Entrant::Offsets(staging, _) => staging.request.producer.producer_id,
                Entrant::Marker(_, ending) => ending.marker.producer_id,
            };
            match entrant {
                _ if !seen.insert(producer) => self.ready.push_back(entrant),
                Entrant::Marker(token, ending) => match around.replicas.would_take(&ending) {
                    Ok(marker) => groups.handle_marker(token, marker, around.now),
                    Err(refusal) => self.refused.push_back((token, Err(refusal))),
                },
                Entrant::Offsets(staging, guard) => {
                    let epoch = staging.request.producer.producer_epoch;
                    match around.replicas.still_holds(self.partition, &guard, producer, epoch) {
                        Ok(true) => {
                            let Staging { token, request, adds, bytes, .. } = staging;
                            self.waiting_bytes -= bytes;
                            let request = group::Request::Stage { request, adds };
                            groups.handle_request(token, request, &|name| around.find_topic(name), around.now);
                        }
                        Ok(false) => self.verify(staging, around),
                        Err(refusal) => self.refuse(&staging, refusal),
                    }
                }
            }
        }
    }

    /// The log takes nothing for now.
    pub fn turn_away(&mut self) {
        let refusal = || unavailable("the group's coordinator cannot commit");
        while let Some(entrant) = self.ready.pop_front() {
            match entrant {
                Entrant::Offsets(staging, _) => self.refuse(&staging, refusal()),
                Entrant::Marker(token, _) => self.refused.push_back((token, Err(refusal()))),
            }
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.waiting_bytes
    }

    pub fn poll_answer(&mut self) -> Option<(Token, Answer)> {
        self.refused.pop_front()
    }
}
