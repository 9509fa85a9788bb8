//! Transactions: each has one outcome, which its markers, its offset, its readers and its producer all agree on.

use std::collections::{BTreeMap, BTreeSet};

use millrace::txn::Tally;
use millrace_wire::batch::{BatchHeader, Marker};
use millrace_wire::{Offset, PartitionId, ProducerId};

use super::logs::Logs;

/// Which batch of which transaction. It is in the batch's timestamp, so that no check relies on epochs or sequences.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label {
    pub number: u64,
    pub batch: u8,
}

impl Label {
    pub fn timestamp(self) -> i64 {
        (self.number << 8) as i64 + i64::from(self.batch)
    }

    fn of(header: &BatchHeader) -> Self {
        Self { number: header.base_timestamp as u64 >> 8, batch: header.base_timestamp as u8 }
    }
}

struct Transaction {
    name: &'static str,
    planned_batches: usize,
    stored: BTreeSet<u8>,
    marked: BTreeSet<PartitionId>,
    asked_to_commit: bool,
    /// Whether it was committed, and what first showed that.
    outcome: Option<(bool, &'static str)>,
}

#[derive(Default)]
struct Partition {
    checked: Offset,
    open: BTreeMap<ProducerId, u64>,
}

#[derive(Default)]
pub struct Transactions {
    all: BTreeMap<u64, Transaction>,
    partitions: BTreeMap<PartitionId, Partition>,
    last_committed: BTreeMap<&'static str, u64>,
    /// What the coordinators have counted.
    pub tally: Tally,
    pub fenced: u64,
}

impl Transactions {
    pub fn watch(&mut self, partition: PartitionId) {
        self.partitions.insert(partition, Partition::default());
    }

    pub fn observe_begin(&mut self, number: u64, name: &'static str, planned_batches: usize) {
        let (stored, marked) = Default::default();
        let begun = Transaction { name, planned_batches, stored, marked, asked_to_commit: false, outcome: None };
        self.all.insert(number, begun);
    }

    pub fn observe_commit_request(&mut self, number: u64) {
        self.get(number).asked_to_commit = true;
    }

    pub fn last_committed(&self, name: &str) -> Option<u64> {
        self.last_committed.get(name).copied()
    }

    pub fn settle(&mut self, number: u64, committed: bool, evidence: &'static str) {
        let Transaction { name, planned_batches, stored, asked_to_commit, outcome, .. } = self.get(number);
        let first = *outcome.get_or_insert((committed, evidence));
        assert_eq!(
            first.0,
            committed,
            "transaction {number} of {name} is torn: {first:?}, {:?}",
            (committed, evidence)
        );
        if committed {
            assert!(*asked_to_commit, "transaction {number} of {name} is committed unasked: {evidence}");
            assert_eq!(stored.len(), *planned_batches, "transaction {number} of {name} has lost batches");
            let name = *name;
            self.last_committed.entry(name).and_modify(|last| *last = number.max(*last)).or_insert(number);
        }
    }

    pub fn observe_offset(&mut self, name: &str, shown: Option<u64>, floor: Option<u64>) {
        assert!(shown >= floor, "the group {name} shows the offset of transaction {shown:?}, not of {floor:?}");
        shown.into_iter().for_each(|number| self.settle(number, true, "its offset was shown"));
    }

    /// Follows what has been committed to each partition.
    pub fn observe_logs(&mut self, logs: &Logs) {
        for id in Vec::from_iter(self.partitions.keys().copied()) {
            for (header, batch) in logs.committed_from(id, self.partitions[&id].checked) {
                self.observe_batch(id, header, Marker::parse(batch));
            }
        }
    }

    fn observe_batch(&mut self, id: PartitionId, header: &BatchHeader, marker: Option<Marker>) {
        let Partition { checked, open } = self.partitions.get_mut(&id).expect("it is watched");
        *checked = header.next_offset();
        if let Some(Marker { producer_id, committed, .. }) = marker {
            if let Some(number) = open.remove(&producer_id) {
                self.get(number).marked.insert(id);
                self.settle(number, committed, "a marker says so");
            }
            return;
        }
        let Label { number, batch } = Label::of(header);
        let first = *open.entry(header.producer_id).or_insert(number);
        assert_eq!(first, number, "{id}: no marker parts two transactions of one producer");
        let Transaction { stored, marked, .. } = self.get(number);
        assert!(!marked.contains(&id), "{id}: a batch of transaction {number} follows its marker");
        assert!(stored.insert(batch), "{id}: a batch of transaction {number} is repeated");
    }

    /// Whether a reader of committed records must be shown this batch, or must not.
    pub fn is_readable(&self, header: &BatchHeader) -> bool {
        if header.is_control() || !header.is_transactional() {
            return !header.is_control();
        }
        let Label { number, .. } = Label::of(header);
        self.all[&number].outcome.unwrap_or_else(|| panic!("transaction {number} was fetched before its end")).0
    }

    /// Of those that have stored a batch.
    pub fn count(&self, committed: bool) -> u64 {
        let has_ended = |it: &&Transaction| it.outcome.is_some_and(|outcome| outcome.0 == committed);
        self.all.values().filter(has_ended).filter(|it| !it.stored.is_empty()).count() as u64
    }

    pub fn is_any_open(&self) -> bool {
        self.partitions.values().any(|partition| !partition.open.is_empty())
    }

    fn get(&mut self, number: u64) -> &mut Transaction {
        self.all.get_mut(&number).unwrap_or_else(|| panic!("no producer began transaction {number}"))
    }
}
