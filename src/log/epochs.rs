//! Which leader epoch wrote which offsets.

use millrace_wire::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

/// The first offset of each epoch that has batches. An election without writes leaves no entry, so two replicas with
/// the same batches always have the same history.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epochs(Vec<(LeaderEpoch, Offset)>);

impl Epochs {
    /// Takes note of an appended batch.
    pub fn record(&mut self, epoch: LeaderEpoch, base_offset: Offset) {
        if epoch > self.last() {
            self.0.push((epoch, base_offset));
        }
    }

    /// Forgets the batches from `end` on.
    pub fn truncate(&mut self, end: Offset) {
        self.0.truncate(self.0.partition_point(|&(_, start)| start < end));
    }

    pub fn starts(&self) -> impl Iterator<Item = Offset> {
        self.0.iter().map(|&(_, start)| start)
    }

    /// The epoch of the last batch, or `NONE`.
    pub fn last(&self) -> LeaderEpoch {
        self.0.last().map_or(LeaderEpoch::NONE, |&(epoch, _)| epoch)
    }

    /// The largest epoch up to `epoch` that has batches, and where they end. Without one, `NONE` and `log_start`.
    pub fn end_of(&self, epoch: LeaderEpoch, log_start: Offset, log_end: Offset) -> (LeaderEpoch, Offset) {
        let (up_to, later) = self.0.split_at(self.0.partition_point(|&(known, _)| known <= epoch));
        match up_to.last() {
            Some(&(found, _)) => (found, later.first().map_or(log_end, |&(_, start)| start)),
            None => (LeaderEpoch::NONE, log_start),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(batches: &[(i32, i64)]) -> Epochs {
        let mut epochs = Epochs::default();
        batches.iter().for_each(|&(epoch, offset)| epochs.record(LeaderEpoch(epoch), Offset(offset)));
        epochs
    }

    #[test]
    fn an_epoch_without_batches_ends_where_the_one_before_it_does() {
        let epochs = history(&[(2, 0), (2, 3), (5, 10), (6, 12)]);
        for (asked, found, end) in [(1, -1, 0), (2, 2, 10), (4, 2, 10), (5, 5, 12), (6, 6, 20), (9, 6, 20)] {
            assert_eq!(epochs.end_of(LeaderEpoch(asked), Offset(0), Offset(20)), (LeaderEpoch(found), Offset(end)));
        }
    }

    #[test]
    fn truncation_to_the_start_of_an_epoch_forgets_that_epoch() {
        let mut epochs = history(&[(2, 0), (5, 10), (6, 12)]);
        epochs.truncate(Offset(11));
        assert_eq!(epochs.last(), LeaderEpoch(5));
        epochs.truncate(Offset(10));
        epochs.record(LeaderEpoch(3), Offset(10));
        assert_eq!(epochs, history(&[(2, 0), (3, 10)]));
    }
}
