//! One broker's machine: what its disk holds, and the process that runs on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace::broker::apply::Logs;
use millrace::broker::control::{ControlPlane, Identity};
use millrace::broker::coordinators::{Courier, Term};
use millrace::broker::metadata::Metadata;
use millrace::config::{Config, TopicSettings};
use millrace::log::LogIdentity;
use millrace::quorum::{Quorum, Settings, Store, Stored};
use millrace::replication::{MemoryLog, Replicas, Throttle, Verification};
use millrace_wire::{BrokerEpoch, ClusterId, DirectoryId, Incarnation, LeaderEpoch, PartitionId, Placement};

use super::calls::Caller;
use super::clock::Clock;
use super::coordinator::Coordinator;
use super::events::{Input, Life};

pub const WRITE_TIME: Duration = Duration::from_millis(4);
pub const QUORUM_WRITE_TIME: Duration = Duration::from_millis(2);

pub struct Disk {
    pub directory: DirectoryId,
    pub cluster_id: ClusterId,
    pub raft_id: u64,
    pub quorum: Stored,
    pub logs: BTreeMap<PartitionId, MemoryLog>,
    pub lossy: BTreeSet<PartitionId>,
    /// No controller is known to have heard of this directory.
    pub is_new: bool,
}

impl Disk {
    pub fn empty(random: &mut fastrand::Rng) -> Self {
        let raft_id = random.u64(1..);
        Self {
            directory: DirectoryId(random.u128(1..)),
            cluster_id: ClusterId::NONE,
            raft_id,
            quorum: Stored::new(raft_id),
            logs: BTreeMap::new(),
            lossy: BTreeSet::new(),
            is_new: true,
        }
    }
}

pub struct Shard {
    pub replicas: Replicas<MemoryLog>,
    /// With what was set at run time.
    pub config: Config,
    pub metadata: Arc<Metadata>,
    pub registration: BrokerEpoch,
    /// The leader epoch that each replica was last told.
    pub epochs: BTreeMap<PartitionId, LeaderEpoch>,
    pub tick_is_due: bool,
    pub disk_is_busy: BTreeSet<PartitionId>,
    pub coordinators: BTreeMap<Term, Coordinator>,
    /// Their batches that await an answer, by token.
    pub appends: BTreeMap<u64, Term>,
    /// Who waits for each call that is being served, by token.
    pub callers: BTreeMap<u64, Caller>,
    pub verifier: Courier<Verification>,
    pub verifier_alarm: Option<Instant>,
}

pub struct Process {
    pub life: Life,
    pub plane: ControlPlane,
    /// The true time of its next deadline.
    pub tick_at: Instant,
    /// Its writes of the quorum's log that are under way.
    pub storing: VecDeque<Store>,
    pub shards: Vec<Shard>,
    pub metadata: Arc<Metadata>,
    pub throttle: Throttle,
    pub is_stopping: bool,
    /// While it is frozen: what has arrived since.
    pub frozen: Option<Vec<Input>>,
}

pub struct Machine {
    pub config: Config,
    pub clock: Clock,
    pub disk: Disk,
    pub process: Option<Process>,
    /// Whether a dial to a stopped broker is refused. A machine without power stays silent.
    pub powered: bool,
    /// How long a write to a log usually takes.
    pub write_time: Duration,
    pub quorum_write_time: Duration,
}

impl Machine {
    pub fn new(config: Config, disk: Disk, now: Instant) -> Self {
        let (write_time, quorum_write_time) = (WRITE_TIME, QUORUM_WRITE_TIME);
        Self { config, clock: Clock::new(now), disk, process: None, powered: true, write_time, quorum_write_time }
    }

    pub fn boot(&mut self, life: Life, random: &mut fastrand::Rng, now: Instant) {
        let (tick_at, now) = (now, self.clock.read(now));
        let Self { config, disk, .. } = self;
        let settings = Settings {
            broker: config.broker_id,
            incarnation: Incarnation(life.number),
            directory: disk.directory,
            cluster_id: disk.cluster_id,
            endpoint: config.peer_advertised(),
            voters: config.voters.clone(),
            bootstrap: Vec::new(),
            session_timeout: config.session_timeout,
            // Small, so that brokers often catch up by snapshot.
            snapshot_entries: 24,
        };
        let quorum = Quorum::new(settings, disk.quorum.clone(), random.u64(..), now);
        let lossy = disk.lossy.iter().copied().collect();
        let identity = Identity { directory: disk.directory, shards: random.u16(1..=2), lossy };
        let shard = |_| Shard {
            replicas: Replicas::new(config.broker_id, config.replica_lag_max),
            config: config.clone(),
            metadata: Arc::default(),
            registration: BrokerEpoch(0),
            epochs: BTreeMap::new(),
            tick_is_due: false,
            disk_is_busy: BTreeSet::new(),
            coordinators: BTreeMap::new(),
            appends: BTreeMap::new(),
            callers: BTreeMap::new(),
            verifier: Courier::new(0),
            verifier_alarm: None,
        };
        self.powered = true;
        self.process = Some(Process {
            life,
            plane: ControlPlane::new(config, &identity, quorum, random.u64(..), now),
            tick_at,
            storing: VecDeque::new(),
            shards: (0..identity.shards).map(shard).collect(),
            metadata: Arc::default(),
            throttle: Throttle::default(),
            is_stopping: false,
            frozen: None,
        });
    }

    pub fn running(&self) -> Option<&Process> {
        self.process.as_ref().filter(|process| process.frozen.is_none())
    }
}

/// One shard's view of its machine's logs.
pub struct ShardLogs<'a> {
    pub logs: &'a mut BTreeMap<PartitionId, MemoryLog>,
    pub shard: usize,
    pub shards: usize,
}

impl Logs for ShardLogs<'_> {
    type Log = MemoryLog;

    fn owns(&self, placement: Placement) -> bool {
        usize::from(placement.shard(self.shards as u16)) == self.shard
    }

    fn open(&mut self, identity: LogIdentity, _: TopicSettings) -> MemoryLog {
        self.logs.entry(identity.partition).or_default().clone()
    }

    fn find(&self, partition: PartitionId) -> Option<MemoryLog> {
        self.logs.get(&partition).cloned()
    }
}
