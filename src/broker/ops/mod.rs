//! The broker's operations, which every client protocol calls through a `Caller`. Any shard takes any of them, and routes the work.

mod cluster;
mod fetch;
mod offsets;
mod produce;
mod settings;
mod status;
mod transactions;
mod trim;
mod watermarks;

use std::time::{Duration, Instant};

use millrace_wire::{ErrorCode, PartitionId, Refusal};
use rustc_hash::FxHashSet;

pub use self::fetch::{Fetch, Fetched, Unsent, Wanted};
pub use self::offsets::{EpochEnd, EpochQuery};
pub(super) use self::produce::unwritten;
pub use self::status::Totals;
use super::shard::Shard;

/// No request waits longer, whatever it asks for.
const MAX_WAIT: Duration = Duration::from_secs(300);

pub fn deadline_in(millis: u32) -> Instant {
    Instant::now() + MAX_WAIT.min(Duration::from_millis(millis.into()))
}

/// Results are matched by partition, so a request may name each only once.
fn check_distinct(mut partitions: impl Iterator<Item = PartitionId>) -> Result<(), Refusal> {
    let mut seen = FxHashSet::default();
    match partitions.find(|&partition| !seen.insert(partition)) {
        Some(twice) => Err(ErrorCode::INVALID_REQUEST.because(format!("the request names partition {twice} twice"))),
        None => Ok(()),
    }
}

impl Shard {
    /// Why `route` found no owner.
    pub(super) fn unknown(&self, partition: PartitionId) -> Refusal {
        let PartitionId { topic, index } = partition;
        match self.metadata().topics.get(&topic) {
            Some(topic) => {
                ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("{} has no partition {index}", topic.name))
            }
            None => ErrorCode::UNKNOWN_TOPIC_ID.because(format!("this broker knows no topic with the id {topic}")),
        }
    }
}

fn storage_error(partition: PartitionId, error: &std::io::Error) -> ErrorCode {
    tracing::error!("cannot read partition {partition}: {error}");
    ErrorCode::KAFKA_STORAGE_ERROR
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_request_waits_longer_than_five_minutes() {
        let (before, deadline, limit) = (Instant::now(), deadline_in(u32::MAX), Duration::from_secs(300));
        assert!((before + limit..=Instant::now() + limit).contains(&deadline));
    }
}
