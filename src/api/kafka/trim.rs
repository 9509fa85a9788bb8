//! DeleteRecords.

use std::rc::Rc;

use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, client};

use super::partitions::{by_name, find};
use super::unsigned;
use crate::broker::caller::{Caller, Operation};
use crate::broker::ops::deadline_in;

pub async fn delete_records(caller: &Rc<Caller>, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let (mut response, mut cuts) = (DeleteRecordsResponse::default(), Vec::new());
    for DeleteRecordsTopic { name, partitions } in request.topics {
        let ask = |DeleteRecordsPartition { index, offset }| {
            let partition = find(caller, Operation::DELETE, &name, index);
            cuts.extend(partition.map(|partition| client::DeleteRecordsPartition { partition, offset }));
            let code = partition.err().unwrap_or(ErrorCode::NONE);
            TrimmedPartition { index, code, ..Default::default() }
        };
        let partitions = partitions.into_iter().map(ask).collect();
        response.topics.push(TrimmedTopic { name, partitions });
    }

    let asked = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions).filter(|answer| answer.code.is_ok());
    match caller.delete_records(cuts, deadline_in(unsigned(request.timeout_ms))).await {
        Err(refusal) => asked.for_each(|answer| answer.code = refusal.code),
        Ok(results) => {
            for (answer, result) in asked.zip(results) {
                (answer.low_watermark, answer.code) = (result.start_offset, by_name(result.code));
            }
        }
    }
    response
}
