//! How far each group that this broker coordinates is behind each of its topics.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

use millrace_wire::{Offset, PartitionId};
use rustc_hash::FxHashMap;

use super::collector::PATIENCE;
use crate::broker::shard::{Common, Shard};
use crate::runtime;

/// Bounds the time that a scrape takes from a shard.
const MAX_OFFSETS: usize = 100_000;
const MAX_GROUP_BYTES: usize = 255;

/// The labels of a group and a topic.
type Series = (String, String);

#[derive(Default)]
pub struct Positions {
    committed: BTreeMap<Series, Vec<(PartitionId, Offset)>>,
    /// Series that are over a limit.
    omitted: usize,
}

pub struct Lags {
    pub records: Vec<(Series, i64)>,
    pub over_limit: usize,
    /// Series with a partition whose leader did not tell its end. A part of the sum would pass for progress.
    pub unknown: usize,
}

impl Positions {
    pub fn of(shard: &Shard) -> Self {
        let (mut positions, mut room) = (Self::default(), MAX_OFFSETS);
        shard.visit_coordinators(|coordinator| {
            for (group, topic, offsets) in coordinator.committed() {
                if positions.committed.len() < shard.common.config.metrics_max_group_series && offsets.len() <= room {
                    room -= offsets.len();
                    positions.committed.insert((label(group), topic.to_owned()), offsets.collect());
                } else {
                    positions.omitted += 1;
                }
            }
        });
        positions
    }

    pub fn merge(&mut self, mut more: Self, limit: usize) {
        self.committed.append(&mut more.committed);
        self.omitted += more.omitted;
        while self.committed.len() > limit {
            self.committed.pop_last();
            self.omitted += 1;
        }
    }

    fn behind(self, ends: &FxHashMap<PartitionId, Offset>) -> Lags {
        // A negative offset stands for none. One past the end was read since the end was taken, or was set by hand.
        let lag = |&(partition, offset): &(PartitionId, Offset)| {
            if offset.0 < 0 { Some(0) } else { Some((ends.get(&partition)?.0 - offset.0).max(0)) }
        };
        let count = self.committed.len();
        let sum = |(series, offsets): (_, Vec<_>)| Some((series, offsets.iter().map(lag).sum::<Option<i64>>()?));
        let records: Vec<_> = self.committed.into_iter().filter_map(sum).collect();
        Lags { over_limit: self.omitted, unknown: count - records.len(), records }
    }
}

/// Nothing is asked unless `shards_answer`, since questions would pile up for a stuck one.
pub async fn measure(common: &Common, positions: Positions, shards_answer: bool) -> Lags {
    let partitions: BTreeSet<_> = positions.committed.values().flatten().map(|&(partition, _)| partition).collect();
    let ask = async {
        if partitions.is_empty() || !shards_answer {
            return None;
        }
        let (reply, answer) = async_channel::bounded(1);
        let job = move |shard: &Rc<Shard>| {
            let (shard, deadline) = (shard.clone(), Instant::now() + PATIENCE);
            runtime::spawn(async move { _ = reply.try_send(shard.high_watermarks(partitions, deadline).await) });
        };
        common.router.send(0, job).await;
        answer.recv().await.ok()
    };
    let ends = runtime::timeout(2 * PATIENCE, ask).await.ok().flatten();
    positions.behind(&ends.into_iter().flatten().map(|end| (end.partition, end.offset)).collect())
}

/// A long name is cut, and told from others by a checksum.
fn label(group: &str) -> String {
    if group.len() <= MAX_GROUP_BYTES {
        return group.to_owned();
    }
    format!("{}~{:08x}", &group[..group.floor_char_boundary(MAX_GROUP_BYTES)], crc32fast::hash(group.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_is_a_sum_over_partitions_that_is_never_negative_and_never_partial() {
        let partition = |index| PartitionId { index, ..Default::default() };
        let group = |name: &str, offsets: &[i64]| {
            ((name.to_owned(), "t".to_owned()), (0..).map(partition).zip(offsets.iter().copied().map(Offset)).collect())
        };
        let committed = [group("a", &[3, 4]), group("b", &[i64::MAX, i64::MIN]), group("c", &[3, 4, 5])].into();
        let ends = [0, 1].into_iter().map(|index| (partition(index), Offset(10))).collect();
        let Lags { records, unknown, .. } = Positions { committed, omitted: 0 }.behind(&ends);
        assert_eq!((records.into_iter().map(|(_, lag)| lag).collect(), unknown), (vec![13, 0], 1));
    }

    #[test]
    fn long_names_with_the_same_start_get_short_labels_that_differ() {
        let [one, other] = ["a", "b"].map(|end| label(&("é".repeat(10_000) + end)));
        assert!(one != other && one.len() < 270);
    }
}
