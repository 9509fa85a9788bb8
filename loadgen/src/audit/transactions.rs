//! Compares how one producer's transactions ended with what became of their records and their offsets.
//!
//! The transactions are numbered from 1, and each commits its own number as an offset.

use millrace_wire::Offset;

use super::Reading;
use crate::report::TransactionFindings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Committed,
    Aborted,
    /// The producer gave up asking.
    Unknown,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    /// With the number of records in each.
    ended: Vec<(Fate, u32)>,
    last_committed: Option<Offset>,
    /// Those about offsets, which can only be made while the producer runs.
    pub findings: TransactionFindings,
}

impl History {
    /// Of the transaction that ends next.
    pub fn next_offset(&self) -> Offset {
        Offset(self.ended.len() as i64 + 1)
    }

    pub fn end(&mut self, fate: Fate, records: u32) {
        if fate == Fate::Committed {
            self.last_committed = Some(self.next_offset());
        }
        self.ended.push((fate, records));
    }

    /// Checks the group's stable offset, at a time when every transaction has a known fate.
    pub fn saw_offset(&mut self, producer: usize, seen: Option<Offset>) {
        if seen == self.last_committed {
            return;
        }
        let fate = seen.and_then(|seen| self.ended.get(usize::try_from(seen.0).ok()?.checked_sub(1)?));
        if seen.is_none() || fate.is_some_and(|(fate, _)| *fate == Fate::Committed) {
            self.findings.missing_offsets += 1;
        } else {
            self.findings.stray_offsets += 1;
        }
        let [seen, last] = [seen, self.last_committed].map(|it| it.map_or("none".to_owned(), |it| it.to_string()));
        self.findings
            .note(|| format!("producer {producer}: the group's offset was {seen}, and its last commit {last}"));
    }

    /// `view` is one reading of every partition. `routes` gives the partition of each record that was sent, in order.
    pub fn compare(&self, producer: usize, view: &[Reading], mut routes: impl FnMut() -> usize) -> TransactionFindings {
        let mut partitions: Vec<_> = view.iter().map(|reading| (reading, 0)).collect();
        partitions.sort_by_key(|(reading, _)| reading.partition);
        let mut was_read = || {
            let (reading, sequence) = &mut partitions[routes()];
            *sequence += 1;
            reading.seen[producer].sequences.contains(*sequence - 1)
        };
        let mut found = TransactionFindings::default();
        for (number, &(fate, records)) in (1..).zip(&self.ended) {
            let read = (0..records).filter(|_| was_read()).count() as u32;
            let (is_torn, is_lost) = (0 < read && read < records, fate == Fate::Committed && read < records);
            let is_exposed = fate == Fate::Aborted && read > 0;
            found.torn += u64::from(is_torn);
            found.lost += u64::from(is_lost);
            found.aborted_read += u64::from(is_exposed);
            if is_torn || is_lost || is_exposed {
                found.note(|| {
                    format!("producer {producer}, transaction {number} ({fate:?}): {read} of {records} records read")
                });
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::payload::Stamp;

    /// Each transaction has a record in each of two partitions.
    fn history(fates: &[Fate]) -> History {
        let mut history = History::default();
        fates.iter().for_each(|&fate| history.end(fate, 2));
        history
    }

    /// Torn, lost and aborted but read, for these sequences in each partition.
    fn audit(logs: [&[u64]; 2]) -> [u64; 3] {
        let view = [1, 0].map(|partition| {
            let mut reading = Reading::new(partition, 1);
            for &sequence in logs[partition] {
                reading.record(Offset(0), Some(Stamp { producer: 0, sequence, due_us: 0 }), &[]);
            }
            reading
        });
        let mut routes = [0, 1].into_iter().cycle();
        let history = history(&[Fate::Committed, Fate::Aborted, Fate::Unknown]);
        let found = history.compare(0, &view, || routes.next().unwrap());
        assert_eq!(found.is_clean(), found.examples.is_empty());
        [found.torn, found.lost, found.aborted_read]
    }

    #[test]
    fn a_transaction_of_unknown_fate_may_be_there_or_not_but_not_in_part() {
        assert_eq!(audit([&[0], &[0]]), [0; 3]);
        assert_eq!(audit([&[0, 2], &[0, 2]]), [0; 3]);
        assert_eq!(audit([&[0], &[0, 2]]), [1, 0, 0]);
    }

    #[test]
    fn a_commit_that_is_missing_and_an_abort_that_shows_are_found_whole_or_torn() {
        assert_eq!(audit([&[], &[]]), [0, 1, 0]);
        assert_eq!(audit([&[0], &[]]), [1, 1, 0]);
        assert_eq!(audit([&[0, 1], &[0, 1]]), [0, 0, 1]);
        assert_eq!(audit([&[0], &[0, 1]]), [1, 0, 1]);
    }

    #[test]
    fn only_the_offset_of_the_last_commit_may_show() {
        for (seen, stray, missing) in [(Some(2), 0, 0), (Some(3), 1, 0), (Some(9), 1, 0), (Some(1), 0, 1), (None, 0, 1)]
        {
            let mut history = history(&[Fate::Committed, Fate::Committed, Fate::Aborted]);
            history.saw_offset(0, seen.map(Offset));
            let found = history.findings;
            assert_eq!((found.stray_offsets, found.missing_offsets), (stray, missing), "{seen:?}");
            assert_eq!(found.is_clean(), seen == Some(2));
        }
    }
}
