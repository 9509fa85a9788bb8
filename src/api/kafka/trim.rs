//! DeleteRecords.

use std::rc::Rc;

use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, client};

use super::partitions::{by_name, named};
use super::unsigned;
use crate::broker::ops::deadline_in;
use crate::broker::shard::Shard;

pub async fn delete_records(shard: &Rc<Shard>, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let (metadata, mut response, mut cuts) = (shard.metadata(), DeleteRecordsResponse::default(), Vec::new());
    for DeleteRecordsTopic { name, partitions } in request.topics {
        let ask = |DeleteRecordsPartition { index, offset }| {
            let partition = named(&metadata, &name, index);
            cuts.extend(partition.map(|partition| client::DeleteRecordsPartition { partition, offset }));
            let code = partition.map_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, |_| ErrorCode::NONE);
            TrimmedPartition { index, code, ..Default::default() }
        };
        let partitions = partitions.into_iter().map(ask).collect();
        response.topics.push(TrimmedTopic { name, partitions });
    }

    let asked = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions).filter(|answer| answer.code.is_ok());
    match shard.delete_records(cuts, deadline_in(unsigned(request.timeout_ms))).await {
        Err(refusal) => asked.for_each(|answer| answer.code = refusal.code),
        Ok(results) => {
            for (answer, result) in asked.zip(results) {
                (answer.low_watermark, answer.code) = (result.start_offset, by_name(result.code));
            }
        }
    }
    response
}
