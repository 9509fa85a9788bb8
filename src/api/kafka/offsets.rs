//! ListOffsets and OffsetForLeaderEpoch.

use std::rc::Rc;

use millrace_wire::ErrorCode;
use millrace_wire::client::{EARLIEST, MAX_TIMESTAMP, OffsetQuery, OffsetResult};
use millrace_wire::kafka::*;

use super::partitions::{by_name, find};
use crate::broker::caller::{Caller, Operation};
use crate::broker::ops::EpochQuery;

pub async fn list(caller: &Rc<Caller>, version: i16, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let (mut response, mut queries) = (ListOffsetsResponse::default(), Vec::new());
    let lowest = if version >= 7 { MAX_TIMESTAMP } else { EARLIEST };
    for ListOffsetsTopic { name, partitions } in request.topics {
        let ask = |ListOffsetsPartition { index, current_leader_epoch: leader_epoch, timestamp }| {
            let mut answer = ListedPartition { index, ..Default::default() };
            match find(caller, Operation::DESCRIBE, &name, index) {
                Err(code) => answer.code = code,
                Ok(_) if timestamp < lowest => answer.code = ErrorCode::UNSUPPORTED_VERSION,
                Ok(partition) => queries.push(OffsetQuery { partition, leader_epoch, timestamp }),
            }
            answer
        };
        let partitions = partitions.into_iter().map(ask).collect();
        response.topics.push(ListedTopic { name, partitions });
    }

    let asked = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions).filter(|answer| answer.code.is_ok());
    match caller.list_offsets(queries, request.isolation_level == READ_COMMITTED).await {
        Err(refusal) => asked.for_each(|answer| answer.code = refusal.code),
        Ok(results) => {
            for (answer, OffsetResult { code, offset, timestamp, leader_epoch, .. }) in asked.zip(results) {
                let too_new = code == ErrorCode::OFFSET_NOT_AVAILABLE && version < 5;
                let code = if too_new { ErrorCode::LEADER_NOT_AVAILABLE } else { by_name(code) };
                *answer = ListedPartition { index: answer.index, code, timestamp, offset, leader_epoch };
            }
        }
    }
    response
}

pub async fn epoch_ends(caller: &Rc<Caller>, request: OffsetForLeaderEpochRequest) -> OffsetForLeaderEpochResponse {
    let (mut response, mut queries) = (OffsetForLeaderEpochResponse::default(), Vec::new());
    for EpochTopic { name, partitions } in request.topics {
        let ask = |EpochPartition { index, current_leader_epoch: leader_epoch, leader_epoch: asked }| {
            let partition = find(caller, Operation::DESCRIBE, &name, index);
            queries.extend(partition.map(|partition| EpochQuery { partition, leader_epoch, asked }));
            let code = partition.err().unwrap_or(ErrorCode::NONE);
            EpochEndPartition { index, code, ..Default::default() }
        };
        let partitions = partitions.into_iter().map(ask).collect();
        response.topics.push(EpochEndTopic { name, partitions });
    }

    let asked = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions).filter(|answer| answer.code.is_ok());
    for (answer, result) in asked.zip(caller.epoch_ends(queries).await) {
        match result {
            Ok(end) => (answer.leader_epoch, answer.end_offset) = end,
            Err(code) => answer.code = by_name(code),
        }
    }
    response
}
