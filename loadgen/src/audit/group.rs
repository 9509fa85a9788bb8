//! What the members of one group have read and committed between them.
//!
//! A member that takes over a partition goes on from the last commit, so it may read again what the group has read. It
//! may not begin further on, which shows as lost records, or before a commit that was acknowledged.

use millrace_wire::Offset;

use super::{MAX_EXAMPLES, Reading};
use crate::payload::Stamp;
use crate::report::GroupFindings;

pub(crate) struct GroupReading {
    partitions: Vec<Shared>,
    pub findings: GroupFindings,
}

struct Shared {
    reading: Reading,
    /// The first offset that no member has read.
    next: Offset,
    /// The furthest commit that was acknowledged.
    committed: Offset,
}

impl GroupReading {
    pub fn new(partitions: usize, producers: usize) -> Self {
        let shared =
            |number| Shared { reading: Reading::new(number, producers), next: Offset(0), committed: Offset(0) };
        Self { partitions: (0..partitions).map(shared).collect(), findings: GroupFindings::default() }
    }

    /// As `Reading::record`, and None for a record that the group has read before.
    pub fn record(&mut self, partition: usize, offset: Offset, stamp: Option<Stamp>) -> Option<u64> {
        let shared = &mut self.partitions[partition];
        if offset < shared.next {
            self.findings.redelivered += 1;
            return None;
        }
        shared.next = offset.next();
        Some(shared.reading.record(offset, stamp, &[]))
    }

    /// A member's position, which markers and aborted records move too.
    pub fn reached(&mut self, partition: usize, position: Offset) {
        let next = &mut self.partitions[partition].next;
        *next = position.max(*next);
    }

    pub fn acknowledged(&mut self, commit: &[(usize, Offset)]) {
        self.findings.commits += 1;
        for &(partition, offset) in commit {
            let committed = &mut self.partitions[partition].committed;
            *committed = offset.max(*committed);
        }
    }

    /// What the coordinator owes anyone who asks from now on.
    pub fn floors(&self) -> Vec<Offset> {
        self.partitions.iter().map(|shared| shared.committed).collect()
    }

    /// Checks an offset from the coordinator against the floor from before it was asked.
    pub fn fetched(&mut self, partition: usize, offset: Option<Offset>, floor: Offset) {
        if offset.unwrap_or_default() < floor {
            self.findings.rewound += 1;
            let found = offset.map_or("none".to_owned(), |offset| offset.to_string());
            let example = format!("partition {partition}: the group's offset was {found} after a commit of {floor}");
            if self.findings.examples.len() < MAX_EXAMPLES && !self.findings.examples.contains(&example) {
                self.findings.examples.push(example);
            }
        }
    }

    /// How many offsets before `ends` no member has reached.
    pub fn unread(&self, ends: &[Offset]) -> i64 {
        self.partitions.iter().zip(ends).map(|(shared, &end)| (end - shared.next).max(0)).sum()
    }

    pub fn readings(&self) -> impl Iterator<Item = Reading> {
        self.partitions.iter().map(|shared| shared.reading.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::{Ledger, conclude};

    #[test]
    fn reading_again_is_allowed_and_skipping_is_not() {
        let (mut group, mut ledger) = (GroupReading::new(1, 1), Ledger::new(1));
        (0..5).for_each(|sequence| ledger.acknowledged(0, sequence, Offset(sequence as i64)));
        for sequence in [0, 1, 2, 1, 2, 4] {
            group.record(0, Offset(sequence as i64), Some(Stamp { producer: 0, sequence, due_us: 0 }));
        }
        let found = conclude(group.readings(), &[ledger], false);
        assert_eq!((found.lost, found.duplicated, group.findings.redelivered), (1, 0, 2));
        assert_eq!(group.unread(&[Offset(7)]), 2);
    }

    #[test]
    fn an_offset_before_an_acknowledged_commit_is_found() {
        let mut group = GroupReading::new(1, 1);
        group.fetched(0, None, group.floors()[0]);
        [7, 5].into_iter().for_each(|offset| group.acknowledged(&[(0, Offset(offset))]));
        for (offset, rewound) in [(Some(9), 0), (Some(7), 0), (Some(6), 1), (None, 2)] {
            group.fetched(0, offset.map(Offset), group.floors()[0]);
            assert_eq!(group.findings.rewound, rewound);
        }
    }
}
