//! Finding a partition's first offset, its last, the one for a time, or where a leader epoch ends.

use std::future::ready;
use std::rc::Rc;
use std::time::Instant;

use millrace_wire::client::{EARLIEST, LATEST, MAX_TIMESTAMP, OffsetQuery, OffsetResult};
use millrace_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId, Refusal};

use super::{check_distinct, storage_error};
use crate::broker::shard::Shard;
use crate::log::Log;

const NO_TIMESTAMP: i64 = -1;
const NOT_FOUND: (Offset, i64, LeaderEpoch) = (Offset::NONE, NO_TIMESTAMP, LeaderEpoch::NONE);

/// Where a leader epoch's records end: the largest epoch that is not above the one asked for, and the offset.
pub type EpochEnd = (LeaderEpoch, Offset);

#[derive(Clone, Copy)]
pub struct EpochQuery {
    pub partition: PartitionId,
    /// The current epoch, as the client believes it.
    pub leader_epoch: LeaderEpoch,
    pub asked: LeaderEpoch,
}

impl Shard {
    /// The results, in the queries' order.
    pub async fn list_offsets(
        self: &Rc<Self>,
        queries: Vec<OffsetQuery>,
        read_committed: bool,
    ) -> Result<Vec<OffsetResult>, Refusal> {
        let partitions: Vec<_> = queries.iter().map(|query| query.partition).collect();
        check_distinct(partitions.iter().copied())?;
        let queries = queries.into_iter().map(|query| (query, read_committed)).collect();
        let found = self.ask_owners(queries, |(query, _)| query.partition, Self::find_offset).await;
        let result = |(partition, found): (_, Result<_, _>)| {
            let (offset, timestamp, leader_epoch) = found.unwrap_or(NOT_FOUND);
            OffsetResult { partition, code: found.err().unwrap_or(ErrorCode::NONE), offset, timestamp, leader_epoch }
        };
        Ok(partitions.into_iter().zip(found).map(result).collect())
    }

    /// The results, in the queries' order. Both parts are `NONE` for an epoch that has not begun.
    pub async fn epoch_ends(self: &Rc<Self>, queries: Vec<EpochQuery>) -> Vec<Result<EpochEnd, ErrorCode>> {
        self.ask_owners(queries, |query| query.partition, |shard, query| ready(shard.epoch_end(query))).await
    }

    pub(super) async fn ask_owners<
        Q: Send + 'static,
        T: Send + 'static,
        F: Future<Output = Result<T, ErrorCode>> + 'static,
    >(
        self: &Rc<Self>,
        queries: Vec<Q>,
        partition: fn(&Q) -> PartitionId,
        ask: fn(Rc<Self>, Q) -> F,
    ) -> Vec<Result<T, ErrorCode>> {
        let (groups, unknown) = self.route(queries.into_iter().enumerate().collect(), |(_, query)| partition(query));
        let refuse = |(position, query)| (position, Err(self.unknown(partition(&query)).code));
        let mut results: Vec<_> = unknown.into_iter().map(refuse).collect();
        for (owner, group) in groups {
            let look_up = move |shard: Rc<Shard>| async move {
                let mut results = Vec::with_capacity(group.len());
                for (position, query) in group {
                    results.push((position, ask(shard.clone(), query).await));
                }
                results
            };
            results.extend(self.submit(owner, look_up).await.result().await);
        }
        results.sort_by_key(|(position, _)| *position);
        results.into_iter().map(|(_, result)| result).collect()
    }

    async fn find_offset(
        self: Rc<Self>,
        (query, read_committed): (OffsetQuery, bool),
    ) -> Result<(Offset, i64, LeaderEpoch), ErrorCode> {
        let OffsetQuery { partition, leader_epoch, timestamp } = query;
        let log = self.replicas.borrow().led_log(partition, leader_epoch).cloned()?;
        let end = if read_committed { log.last_stable_offset() } else { log.high_watermark() };
        let epoch = self.replicas.borrow().leader_epoch(partition);
        let current = self.replicas.borrow().check_watermark_is_current(partition, Instant::now());
        let since = if timestamp == MAX_TIMESTAMP { log.max_timestamp().max(0) } else { timestamp };
        let (offset, timestamp) = match since {
            EARLIEST => (log.start_offset(), NO_TIMESTAMP),
            LATEST => current.map(|()| (end, NO_TIMESTAMP))?,
            0.. => match log.offset_for_time(since, end).await {
                Ok(Some(found)) => found,
                // A stale watermark could be hiding the record.
                Ok(None) => return current.map(|()| NOT_FOUND),
                Err(error) => return Err(storage_error(partition, &error)),
            },
            _ => return Err(ErrorCode::INVALID_REQUEST),
        };
        Ok((offset, timestamp, if offset < log.end_offset() { epoch_of(&log, offset) } else { epoch }))
    }

    pub(super) fn epoch_end(&self, query: EpochQuery) -> Result<EpochEnd, ErrorCode> {
        let (EpochQuery { partition, leader_epoch, asked }, replicas) = (query, self.replicas.borrow());
        let (log, current) = (replicas.led_log(partition, leader_epoch)?, replicas.leader_epoch(partition));
        Ok(match log.end_of_epoch(asked) {
            _ if asked.0 < 0 || asked > current => (LeaderEpoch::NONE, Offset::NONE),
            // The log knows only the epochs that have batches.
            (found, end) if found == LeaderEpoch::NONE || asked == current => (asked, end),
            known => known,
        })
    }
}

/// `offset` is in the log.
fn epoch_of(log: &Log, offset: Offset) -> LeaderEpoch {
    let mut epoch = log.last_epoch();
    loop {
        match log.end_of_epoch(LeaderEpoch(epoch.0 - 1)) {
            (earlier, end) if earlier != LeaderEpoch::NONE && offset < end => epoch = earlier,
            _ => return epoch,
        }
    }
}
