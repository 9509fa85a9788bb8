//! What the quorum takes in: its log with the snapshot in it, an export, and messages from peers.
//!
//! An input's first byte says which. Whatever is accepted then runs, in a cluster of three on virtual time.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut};
use millrace::quorum::{LinkEvent, Op, Output, Quorum, Salvage, Settings, Storage, Stored};
use millrace::runtime::disk::SmallFile;
use millrace_wire::quorum::{OnDisk, QuorumMessage, StoredRecord, pack, unpack};
use millrace_wire::{BrokerId, ClusterId, DirectoryId, Endpoint, Incarnation, Revision};

use super::Target;
use super::files::{self, Files, Image, reseal_small_file};

pub const TARGET: Target = Target { seeds, check };

const LOG: u8 = 0;
const EXPORT: u8 = 1;
/// Then the sender, the receiver and a packed message.
const MESSAGE: u8 = 2;
const BROKERS: usize = 3;
const TICK: Duration = Duration::from_millis(50);

fn endpoint(index: usize) -> Endpoint {
    Endpoint { host: format!("host{index}"), port: 1 }
}

struct Cluster {
    brokers: Vec<Quorum>,
    now: Instant,
    /// Every message, with its sender and receiver.
    sent: Vec<(usize, usize, QuorumMessage)>,
    /// What the first broker has stored.
    records: Vec<StoredRecord>,
}

impl Cluster {
    fn start(first: Stored) -> Self {
        let (now, mut first) = (Instant::now(), Some(first));
        let start = |index: usize| {
            let settings = Settings {
                broker: BrokerId(index as i32),
                incarnation: Incarnation(index as u64 + 1),
                directory: DirectoryId(index as u128 + 1),
                cluster_id: ClusterId::NONE,
                endpoint: endpoint(index),
                voters: (0..BROKERS).map(|voter| (BrokerId(voter as i32), endpoint(voter))).collect(),
                bootstrap: Vec::new(),
                session_timeout: Duration::from_secs(2),
                snapshot_entries: 6,
            };
            Quorum::new(settings, first.take().unwrap_or_else(|| Stored::new(index as u64 + 1)), index as u64, now)
        };
        let mut cluster = Self { brokers: (0..BROKERS).map(start).collect(), now, sent: vec![], records: vec![] };
        for (index, broker) in cluster.brokers.iter_mut().enumerate() {
            for peer in (0..BROKERS).filter(|&peer| peer != index) {
                let up = LinkEvent::Up { incarnation: Incarnation(peer as u64 + 1), endpoint: endpoint(peer) };
                broker.handle_link(BrokerId(peer as i32), up, now);
            }
        }
        cluster
    }

    fn formed() -> Self {
        let mut cluster = Self::start(Stored::new(1));
        while cluster.brokers.iter().any(|broker| broker.session().is_none()) {
            cluster.tick();
        }
        cluster.write();
        cluster
    }

    fn write(&mut self) {
        for (index, broker) in self.brokers.iter_mut().enumerate() {
            let create = Op::Create { path: format!("/a/{index}"), value: "1".into(), ephemeral: index == 0 };
            broker.write(vec![create, Op::Set { path: "/b".into(), value: "2".into(), version: None }]);
            broker.read_barrier();
        }
        self.tick();
    }

    /// Messages that are still being exchanged after many rounds wait for the next tick, as on a real network.
    fn tick(&mut self) {
        self.now += TICK;
        let (now, mut in_flight) = (self.now, VecDeque::new());
        self.brokers.iter_mut().for_each(|broker| broker.handle_tick(now));
        for _ in 0..8 {
            for (index, broker) in self.brokers.iter_mut().enumerate() {
                while let Some(output) = broker.poll_output() {
                    match output {
                        Output::Send { to, message } => in_flight.push_back((index, to.0 as usize, message)),
                        Output::Store(store) => {
                            self.records.extend((index == 0).then_some(store.record));
                            broker.handle_stored(store.id, now);
                        }
                        _ => {}
                    }
                }
            }
            for (from, to, message) in in_flight.drain(..).filter(|&(_, to, _)| to < BROKERS) {
                self.brokers[to].handle_message(BrokerId(from as i32), message.clone(), now);
                self.sent.push((from, to, message));
            }
        }
    }

    /// Long enough for an election.
    fn run(mut self) {
        (0..14).for_each(|_| self.tick());
        self.write();
        self.brokers.iter().for_each(|broker| drop((broker.status(), broker.tree().children("/"))));
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let mut cluster = Cluster::formed();
    cluster.write();
    let mut log = vec![LOG];
    for record in cluster.records {
        let packed = pack(&OnDisk::Record(record));
        log.put_u32_le(packed.len() as u32);
        log.put_slice(&packed);
    }
    let mut seeds = vec![log, [&[EXPORT], &cluster.brokers[0].export("/nothing")[..]].concat()];
    let messages = cluster.sent.into_iter().chain(QuorumMessage::samples().into_iter().map(|sample| (1, 0, sample)));
    seeds.extend(messages.map(|(from, to, message)| [&[MESSAGE, from as u8, to as u8], &pack(&message)[..]].concat()));
    seeds
}

/// A block for each record, with the last of them cut short if the input is.
fn log_file(mut records: &[u8]) -> Vec<u8> {
    let mut file = SmallFile { kind: "quorum", version: 1 }.encode(b"");
    while let Ok(length) = { records }.try_get_u32_le() {
        let body;
        (body, records) = records.split_at(records.len().min(4 + length as usize));
        let fields = [body.len() as u32, crc32fast::hash(body)].map(u32::to_le_bytes).concat();
        let sum = crc32fast::hash(&[&(file.len() as u64).to_le_bytes()[..], &fields].concat());
        file.extend([&fields[..], &sum.to_le_bytes(), body].concat());
    }
    [&file, records].concat()
}

fn check(input: &[u8]) -> bool {
    match *input {
        [LOG, ref records @ ..] => {
            let image = Image::from([(Storage::path(Path::new("/")), Some(log_file(records)))]);
            let read = files::run(async || Storage::read(&*Files::new(image), Path::new("/")).await);
            let Ok(Some(stored)) = read else { return false };
            Salvage::from_stored(stored.clone()).into_iter().for_each(refound);
            Cluster::start(stored).run();
        }
        [EXPORT, ref contents @ ..] => {
            let Ok(salvage) = Salvage::from_export(Path::new("export"), &reseal_small_file(contents)) else {
                return false;
            };
            refound(salvage);
        }
        [MESSAGE, from, to, ref packed @ ..] => {
            let (Ok(message), from, to) = (unpack(packed), from % 4, usize::from(to) % BROKERS) else { return false };
            let mut cluster = Cluster::formed();
            cluster.brokers[to].handle_message(BrokerId(from.into()), message, cluster.now);
            cluster.run();
        }
        _ => return false,
    }
    true
}

fn refound(salvage: Salvage) {
    let beyond = (salvage.term() + 1, Revision(salvage.tree().revision().0 + 1));
    let mut stored = Stored::new(0);
    if stored.apply(salvage.refound((BrokerId(0), endpoint(0)), 9, beyond, Vec::new()).unwrap()).is_ok() {
        Cluster::start(stored).run();
    }
}
