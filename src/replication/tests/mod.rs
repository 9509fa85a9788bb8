//! Three replicas of one partition, with the test as their controller, network and disks.

mod disk;
mod isr;
mod producers;
mod streams;
mod transactions;
mod trim;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use millrace_wire::batch::{BatchBuilder, Compression, Origin};
use millrace_wire::client::Acks;
use millrace_wire::*;

use super::*;
use crate::config::TopicSettings;
use crate::runtime::Chunk;

const ID: PartitionId = PartitionId { topic: TopicId(1), index: 0 };
const LAG_TICKS: u32 = 5;

/// A follower's and a leader's broker and stream.
type Link = ((usize, StreamId), (usize, StreamId));

struct Trio {
    now: Instant,
    nodes: Vec<Replicas<MemoryLog>>,
    logs: Vec<MemoryLog>,
    state: PartitionState,
    links: Vec<Link>,
    cut_off: BTreeSet<usize>,
    slow_disks: BTreeSet<usize>,
    answers: BTreeMap<u64, Result<Offset, ProduceError>>,
    proposals: Vec<IsrProposal>,
    verifications: Vec<Verification>,
    tokens: u64,
    disk_reads: usize,
}

fn ids(brokers: &[i32]) -> Vec<BrokerId> {
    brokers.iter().copied().map(BrokerId).collect()
}

fn payload(chunks: Vec<Chunk>) -> Bytes {
    let bytes = |chunk| if let Chunk::Memory(bytes) = chunk { bytes } else { unreachable!() };
    chunks.into_iter().map(bytes).collect::<Vec<_>>().concat().into()
}

impl Trio {
    /// Broker 0 leads, and all are in sync.
    fn new() -> Self {
        let mut trio = Self {
            now: Instant::now(),
            nodes: Vec::new(),
            logs: (0..3).map(|_| MemoryLog::default()).collect(),
            state: PartitionState { replicas: ids(&[0, 1, 2]), ..PartitionState::default() },
            links: Vec::new(),
            cut_off: BTreeSet::new(),
            slow_disks: BTreeSet::new(),
            answers: BTreeMap::new(),
            proposals: Vec::new(),
            verifications: Vec::new(),
            tokens: 0,
            disk_reads: 0,
        };
        trio.nodes = (0..3).map(|broker| trio.boot(broker)).collect();
        trio.elect(0, &[0, 1, 2]);
        trio
    }

    fn boot(&self, broker: usize) -> Replicas<MemoryLog> {
        let mut node = Replicas::new(BrokerId(broker as i32), TICK * LAG_TICKS);
        node.handle_registered(BrokerEpoch(100 + self.tokens + broker as u64));
        node.handle_lease(self.now + Duration::from_secs(3600));
        node.handle_brokers((0..3).map(|id| (BrokerId(id), 1)).collect());
        node
    }

    fn restart(&mut self, broker: usize) {
        self.logs[broker].crash();
        self.nodes[broker] = self.boot(broker);
        for ends in self.links.extract_if(.., |(from, to)| from.0 == broker || to.0 == broker) {
            let (other, stream) = if ends.0.0 == broker { ends.1 } else { ends.0 };
            self.nodes[other].handle_closed(stream);
        }
    }

    fn tell(&mut self, broker: usize) {
        let log = self.logs[broker].clone();
        self.nodes[broker].handle_state(ID, &"t".into(), TopicSettings::default(), &self.state, || log);
    }

    /// Brokers that are cut off hear nothing.
    fn set_isr(&mut self, isr: &[i32]) {
        self.state.isr = ids(isr);
        self.state.partition_epoch = self.state.partition_epoch.next();
        for broker in 0..3 {
            if !self.cut_off.contains(&broker) {
                self.tell(broker);
            }
        }
        self.run();
    }

    fn elect(&mut self, leader: i32, isr: &[i32]) {
        (self.state.leader, self.state.leader_epoch) = (BrokerId(leader), self.state.leader_epoch.next());
        self.set_isr(isr);
    }

    fn send(&mut self, broker: usize, acks: Acks, origin: Origin, value: &[u8]) -> u64 {
        let mut batch = BatchBuilder::new();
        batch.push(0, None, Some(value), &[]);
        self.send_batch(broker, acks, batch.finish(Compression::None, origin))
    }

    fn send_batch(&mut self, broker: usize, acks: Acks, batch: bytes::BytesMut) -> u64 {
        self.send_as(Writer::Client, broker, acks, batch)
    }

    fn send_as(&mut self, writer: Writer, broker: usize, acks: Acks, batch: bytes::BytesMut) -> u64 {
        self.tokens += 1;
        let (token, deadline) = (self.tokens, self.now + Duration::from_secs(30));
        self.nodes[broker]
            .handle_append(Append { token, partition: ID, batch, acks, deadline, clock_ms: 0, writer }, self.now);
        self.run();
        token
    }

    fn produce(&mut self, broker: usize) -> u64 {
        self.send(broker, Acks::All, Origin::NONE, &self.tokens.to_be_bytes())
    }

    fn answer(&self, token: u64) -> Option<Result<i64, ErrorCode>> {
        self.answers.get(&token).map(|result| result.clone().map(|offset| offset.0).map_err(|error| error.refusal.code))
    }

    fn tick(&mut self, count: u32) {
        for _ in 0..count {
            self.now += TICK;
            self.nodes.iter_mut().filter(|node| node.wants_ticks()).for_each(|node| node.handle_tick(self.now));
            self.run();
        }
    }

    fn proposed(&mut self) -> Vec<Vec<i32>> {
        let brokers = |proposal: &IsrProposal| proposal.isr.iter().map(|member| member.broker.0).collect();
        self.proposals.iter().map(brokers).collect()
    }

    fn assert_logs_match(&self, records: i64) {
        for log in &self.logs {
            assert_eq!(log.end_offset(), Offset(records));
            assert_eq!(log.batches(), self.logs[0].batches());
        }
    }

    fn run(&mut self) {
        while self.step_nodes() | self.step_links() {}
    }

    fn step_nodes(&mut self) -> bool {
        let mut moved = false;
        for broker in 0..3 {
            if !self.slow_disks.contains(&broker) {
                if self.logs[broker].finish_truncation() {
                    self.nodes[broker].handle_truncated(ID);
                }
                if self.logs[broker].sync() {
                    self.nodes[broker].handle_durable(ID);
                }
            }
            while let Some(output) = self.nodes[broker].poll_output() {
                moved = true;
                match output {
                    Output::Produced { token, result, .. } => assert!(self.answers.insert(token, result).is_none()),
                    Output::Verify(verification) => self.verifications.push(verification),
                    Output::ProposeIsr(proposal) => self.proposals.push(proposal),
                    Output::Dial { stream, broker: BrokerId(leader), .. } => {
                        let accepted = self.nodes[leader as usize].handle_accepted(BrokerId(broker as i32));
                        self.links.push(((broker, stream), (leader as usize, accepted)));
                    }
                    Output::CatchUp(request) => {
                        self.disk_reads += 1;
                        let read = self.logs[broker].read(request.from, request.max_bytes);
                        self.nodes[broker].handle_caught_up(request, read);
                    }
                    Output::Readable(_) | Output::Wake(_) | Output::Close(_) => {}
                }
            }
        }
        moved
    }

    fn step_links(&mut self) -> bool {
        let mut moved = false;
        for &((follower, source), (leader, feed)) in &self.links {
            if self.cut_off.contains(&follower) || self.cut_off.contains(&leader) {
                continue;
            }
            if let Some(message) = self.nodes[follower].poll_to_leader(source) {
                self.nodes[leader].handle_from_follower(feed, message);
                moved = true;
            }
            if let Some((message, chunks)) = self.nodes[leader].poll_to_follower(feed) {
                self.nodes[follower].handle_from_leader(source, message, payload(chunks));
                moved = true;
            }
        }
        moved
    }
}
