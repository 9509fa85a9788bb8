//! What the requests about partitions share: finding one by name, and telling a client where its leader went.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_wire::client::BrokerInfo;
use millrace_wire::kafka::{Broker, CurrentLeader};
use millrace_wire::{BrokerId, ErrorCode, PartitionId};

use super::Client;
use crate::broker::caller::{Caller, Operation};
use crate::broker::metadata::Metadata;

pub fn named(metadata: &Metadata, topic: &str, index: i32) -> Option<PartitionId> {
    metadata.topic_ids.get(topic).map(|&topic| PartitionId { topic, index })
}

/// For an answer to a client, which must not show whether a topic exists that it may not use.
pub fn find(caller: &Caller, operation: Operation, topic: &str, index: i32) -> Result<PartitionId, ErrorCode> {
    caller.find_topic(operation, topic).map(|topic| PartitionId { topic, index })
}

/// The code for a client that gave the topic's name. It may have been deleted since that was looked up.
pub fn by_name(code: ErrorCode) -> ErrorCode {
    if code == ErrorCode::UNKNOWN_TOPIC_ID { ErrorCode::UNKNOWN_TOPIC_OR_PARTITION } else { code }
}

/// For versions from before `KAFKA_STORAGE_ERROR`, whose clients would not retry it.
pub fn without_storage_error(code: ErrorCode) -> ErrorCode {
    if code == ErrorCode::KAFKA_STORAGE_ERROR { ErrorCode::NOT_LEADER_OR_FOLLOWER } else { code }
}

pub fn broker(BrokerInfo { id, endpoint, rack, .. }: BrokerInfo) -> Broker {
    Broker { id, host: endpoint.host, port: endpoint.port.into(), rack }
}

/// The leaders that one response names, with which a client can retry without asking for metadata.
pub struct Hints<'a> {
    metadata: Arc<Metadata>,
    listener: &'a str,
    leaders: BTreeMap<BrokerId, Broker>,
}

impl<'a> Hints<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { metadata: client.caller.metadata(), listener: client.caller.listener(), leaders: BTreeMap::new() }
    }

    pub fn leader(&mut self, partition: PartitionId, code: ErrorCode) -> CurrentLeader {
        if matches!(code, ErrorCode::NOT_LEADER_OR_FOLLOWER | ErrorCode::FENCED_LEADER_EPOCH)
            && let Some(state) = self.metadata.partition(partition)
            && let Some(leader) = self.metadata.broker_on(state.leader, self.listener)
        {
            self.leaders.insert(leader.id, broker(leader));
            return CurrentLeader { id: state.leader, epoch: state.leader_epoch };
        }
        CurrentLeader::default()
    }

    pub fn endpoints(self) -> Vec<Broker> {
        self.leaders.into_values().collect()
    }
}
