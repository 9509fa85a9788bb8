//! DescribeProducers.

use std::rc::Rc;

use millrace_wire::ErrorCode;
use millrace_wire::client::ProducerState;
use millrace_wire::kafka::*;

use super::partitions::{by_name, find};
use crate::broker::caller::{Caller, Operation};

pub async fn describe(caller: &Rc<Caller>, request: DescribeProducersRequest) -> DescribeProducersResponse {
    let (mut response, mut known) = (DescribeProducersResponse::default(), Vec::new());
    for ProducersTopic { name, partitions } in request.topics {
        let ask = |index| {
            let partition = find(caller, Operation::READ, &name, index);
            known.extend(partition);
            let code = partition.err().unwrap_or(ErrorCode::NONE);
            PartitionProducers { index, code, ..Default::default() }
        };
        let partitions = partitions.into_iter().map(ask).collect();
        response.topics.push(TopicProducers { name, partitions });
    }

    let asked = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions).filter(|answer| answer.code.is_ok());
    match caller.describe_producers(known).await {
        Err(refusal) => {
            asked.for_each(|answer| (answer.code, answer.message) = (refusal.code, Some(refusal.message.clone())))
        }
        Ok(results) => {
            for (answer, result) in asked.zip(results) {
                (answer.code, answer.producers) = (by_name(result.code), result.producers.iter().map(active).collect());
            }
        }
    }
    response
}

fn active(state: &ProducerState) -> ActiveProducer {
    ActiveProducer {
        producer_id: state.producer_id,
        producer_epoch: state.producer_epoch.0.into(),
        last_sequence: state.last_sequence,
        last_timestamp: state.last_timestamp,
        coordinator_epoch: state.coordinator_epoch.0,
        transaction_start: state.transaction_start,
    }
}
