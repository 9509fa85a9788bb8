//! Finding a partition's first offset, its last, or the one for a time.

use std::rc::Rc;
use std::time::Instant;

use millrace_wire::client::{EARLIEST, LATEST, OffsetQuery, OffsetResult};
use millrace_wire::{ErrorCode, Offset, PartitionId, Refusal};

use super::{check_distinct, storage_error};
use crate::broker::shard::Shard;

const NO_TIMESTAMP: i64 = -1;

impl Shard {
    pub async fn list_offsets(self: &Rc<Self>, queries: Vec<OffsetQuery>) -> Result<Vec<OffsetResult>, Refusal> {
        check_distinct(queries.iter().map(|query| query.partition))?;
        let (groups, unknown) = self.route(queries, |query| query.partition);
        let mut results: Vec<_> =
            unknown.iter().map(|query| result(query.partition, Err(self.unknown(query.partition).code))).collect();
        for (owner, group) in groups {
            let look_up = move |shard: Rc<Shard>| async move {
                let mut results = Vec::with_capacity(group.len());
                for query in group {
                    results.push(result(query.partition, shard.find_offset(query).await));
                }
                results
            };
            results.extend(self.submit(owner, look_up).await.result().await);
        }
        Ok(results)
    }

    async fn find_offset(&self, query: OffsetQuery) -> Result<(Offset, i64), ErrorCode> {
        let OffsetQuery { partition, leader_epoch, timestamp } = query;
        let log = self.replicas.borrow().led_log(partition, leader_epoch).cloned()?;
        let high_watermark = log.high_watermark();
        let current = self.replicas.borrow().check_watermark_is_current(partition, Instant::now());
        match timestamp {
            EARLIEST => Ok((log.start_offset(), NO_TIMESTAMP)),
            LATEST => current.map(|()| (high_watermark, NO_TIMESTAMP)),
            0.. => match log.offset_for_time(timestamp, high_watermark).await {
                Ok(Some(found)) => Ok(found),
                // A stale watermark could be hiding the record.
                Ok(None) => current.map(|()| (Offset::NONE, NO_TIMESTAMP)),
                Err(error) => Err(storage_error(partition, &error)),
            },
            _ => Err(ErrorCode::INVALID_REQUEST),
        }
    }
}

fn result(partition: PartitionId, found: Result<(Offset, i64), ErrorCode>) -> OffsetResult {
    let (offset, timestamp) = found.unwrap_or((Offset::NONE, NO_TIMESTAMP));
    OffsetResult { partition, code: found.err().unwrap_or(ErrorCode::NONE), offset, timestamp }
}
