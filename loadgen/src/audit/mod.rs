//! Compares what producers were told with what consumers read.
//!
//! Both sides keep ranges of sequence numbers for each pair of a producer and a partition, so memory grows with the
//! number of things that went wrong and never with the length of the run. Each abort leaves gaps in those ranges, and
//! each transaction takes a few bytes.

mod group;
mod ranges;
mod reader;
mod stability;
#[cfg(test)]
mod tests;
mod transactions;

use std::collections::BTreeMap;

use millrace_wire::Offset;

use crate::payload::{Stamp, mix};
use crate::report::Findings;
use crate::workload::Acks;
pub(crate) use group::GroupReading;
use ranges::Ranges;
pub use reader::{Handful, Reader, Source};
pub(crate) use stability::Stability;
pub(crate) use transactions::{Fate, History};

pub(crate) const MAX_EXAMPLES: usize = 5;

/// What one producer was told about its records.
#[derive(Debug)]
pub struct Ledger {
    partitions: Vec<Told>,
    pub(crate) transactions: History,
}

#[derive(Clone, Debug, Default)]
struct Told {
    next_sequence: u64,
    acked: Ranges,
    not_written: Ranges,
    /// The sum of a hash of each acknowledged record's sequence and offset.
    places: u64,
    /// Under acks=0 there are no offsets.
    is_unplaced: bool,
}

impl Ledger {
    pub fn new(partitions: usize) -> Self {
        Self { partitions: vec![Told::default(); partitions], transactions: History::default() }
    }

    pub fn next_sequence(&mut self, partition: usize) -> u64 {
        let told = &mut self.partitions[partition];
        told.next_sequence += 1;
        told.next_sequence - 1
    }

    pub fn acknowledged(&mut self, partition: usize, sequence: u64, offset: Offset) {
        let told = &mut self.partitions[partition];
        told.acked.insert(sequence);
        told.places = told.places.wrapping_add(mix(sequence, offset.0 as u64));
        told.is_unplaced |= offset == Offset::NONE;
    }

    /// A record that failed with an unknown outcome needs no entry: it may be in the log or not.
    pub fn not_written(&mut self, partition: usize, sequence: u64) {
        self.partitions[partition].not_written.insert(sequence);
    }
}

/// What one consumer read from one partition.
#[derive(Clone, Debug)]
pub struct Reading {
    partition: usize,
    /// Indexed by producer.
    seen: Vec<Seen>,
    findings: Findings,
}

#[derive(Clone, Debug, Default)]
struct Seen {
    sequences: Ranges,
    /// What others have read before.
    expected: Ranges,
    places: u64,
}

impl Reading {
    pub fn new(partition: usize, producers: usize) -> Self {
        Self { partition, seen: vec![Seen::default(); producers], findings: Findings::default() }
    }

    /// `stamp` is None for a value that failed its check. `ledgers` is empty while the producers still run, and then
    /// offsets are not compared. Returns how many records further on the consumer now is, gaps included.
    pub fn record(&mut self, offset: Offset, stamp: Option<Stamp>, ledgers: &[Ledger]) -> u64 {
        self.findings.read += 1;
        let Some(Stamp { producer, sequence, .. }) = stamp.filter(|it| usize::from(it.producer) < self.seen.len())
        else {
            self.findings.corrupt += 1;
            self.note(|| format!("the value at offset {offset} is not one that this run sent there"));
            return 0;
        };
        let seen = &mut self.seen[usize::from(producer)];
        let end = seen.sequences.end();
        if !seen.sequences.insert(sequence) {
            self.findings.duplicated += 1;
            self.note(|| format!("offset {offset} repeats record {sequence} of producer {producer}"));
            return 0;
        }
        if ledgers.get(usize::from(producer)).is_some_and(|it| it.partitions[self.partition].acked.contains(sequence)) {
            seen.places = seen.places.wrapping_add(mix(sequence, offset.0 as u64));
        }
        if sequence < end {
            self.findings.reordered += 1;
            self.note(|| format!("offset {offset} holds record {sequence} of producer {producer}, after {}", end - 1));
        }
        (sequence + 1).saturating_sub(end)
    }

    fn conclude(mut self, ledgers: &[Ledger], compare_offsets: bool) -> Findings {
        for (producer, (ledger, seen)) in ledgers.iter().zip(std::mem::take(&mut self.seen)).enumerate() {
            let told = &ledger.partitions[self.partition];
            let lost = told.acked.with(&seen.expected).without(&seen.sequences);
            if let Some(run) = lost.first_run() {
                self.findings.lost += lost.count();
                self.note(|| {
                    format!("records {run:?} of producer {producer} were acknowledged or read, and are missing")
                });
            } else if compare_offsets && !told.is_unplaced && told.places != seen.places {
                self.findings.misplaced += 1;
                self.note(|| format!("the records of producer {producer} are not at their acknowledged offsets"));
            }
            let phantom = told.not_written.count() - told.not_written.without(&seen.sequences).count();
            if phantom > 0 {
                self.findings.phantom += phantom;
                self.note(|| format!("{phantom} records of producer {producer} were reported as not written"));
            }
        }
        self.findings
    }

    fn note(&mut self, describe: impl FnOnce() -> String) {
        if self.findings.examples.len() < MAX_EXAMPLES {
            self.findings.examples.push(format!("partition {}: {}", self.partition, describe()));
        }
    }
}

/// A record that a consumer has seen is committed, so the log must hold it even if it was never acknowledged.
pub fn expect_again(log: &mut [Reading], live: &[Reading]) {
    let mut log: BTreeMap<_, _> = log.iter_mut().map(|reading| (reading.partition, &mut reading.seen)).collect();
    for earlier in live {
        let Some(later) = log.get_mut(&earlier.partition) else { continue };
        for (later, earlier) in later.iter_mut().zip(&earlier.seen) {
            later.expected = later.expected.with(&earlier.sequences);
        }
    }
}

/// `compare_offsets` is for readings that were made with the ledgers. A partition that several subscriptions read
/// counts once, with the worst of what they found.
pub fn conclude(readings: impl IntoIterator<Item = Reading>, ledgers: &[Ledger], compare_offsets: bool) -> Findings {
    let mut partitions = BTreeMap::<usize, Findings>::new();
    for reading in readings {
        let worst = partitions.entry(reading.partition).or_default();
        combine(worst, reading.conclude(ledgers, compare_offsets), u64::max);
    }
    let mut total = Findings::default();
    partitions.into_values().for_each(|findings| combine(&mut total, findings, u64::saturating_add));
    total
}

fn combine(into: &mut Findings, other: Findings, by: fn(u64, u64) -> u64) {
    macro_rules! counts {
        ($($field:ident),*) => {$(into.$field = by(into.$field, other.$field);)*};
    }
    counts!(read, lost, duplicated, reordered, corrupt, phantom, misplaced);
    into.examples.extend(other.examples);
    into.examples.dedup();
    into.examples.truncate(MAX_EXAMPLES);
}

pub(crate) fn meaning(acks: Acks) -> &'static str {
    match acks {
        Acks::All => "acks=all: every in-sync replica had each acknowledged record, so none may be lost.",
        Acks::Leader => {
            "acks=1: only the leader had each acknowledged record, so a change of leader may lose some, and a retry \
             may repeat some. The audit still counts them and fails: that is the cost of acks=1, not a broken promise."
        }
        Acks::None => {
            "acks=0: the brokers acknowledge nothing, so \"acked\" and its latency mean written to a socket, and any \
             fault may lose records. The audit still counts them and fails: that is the cost of acks=0."
        }
    }
}
