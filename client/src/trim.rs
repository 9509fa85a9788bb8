//! Deleting a partition's oldest records.

use millrace_wire::client::{DeleteRecordsPartition, DeleteRecordsRequest, DeleteRecordsResponse};
use millrace_wire::{ErrorCode, Offset, PartitionId};
use tokio::time::{sleep, timeout};

use crate::cluster::{BROKER_TIMEOUT_MS, Cluster, call_while_alive};
use crate::{Admin, Error, Position, backoff};

impl Admin {
    /// Deletes the records before `position`, on every replica in sync. Returns where the partition now starts.
    pub async fn delete_records(&self, topic: &str, partition: i32, position: Position) -> Result<Offset, Error> {
        let topic = self.cluster.follow(topic, false).await?;
        // Fixed once, so that a retry cannot take records that were written meanwhile.
        let offset = self.cluster.offsets(&topic, &[partition], position, self.isolation).await?[0];
        let cut = DeleteRecordsPartition { partition: PartitionId { topic: topic.id, index: partition }, offset };
        let mut obstacle = format!("no answer from the leader of {}-{partition}", topic.name);
        let attempts = async {
            let mut failures = 0;
            loop {
                match ask_leader(&self.cluster, &topic.name, cut).await {
                    Err(error) if error.is_retriable() => obstacle = error.to_string(),
                    outcome => return outcome,
                }
                failures += 1;
                sleep(backoff(failures)).await;
            }
        };
        let result = timeout(self.cluster.config.call_timeout, attempts).await;
        result.unwrap_or(Err(Error::TimedOut(obstacle)))
    }
}

async fn ask_leader(cluster: &Cluster, name: &str, cut: DeleteRecordsPartition) -> Result<Offset, Error> {
    let (view, index) = (cluster.view(), cut.partition.index);
    let refuse = |code| {
        let why = match code {
            ErrorCode::POLICY_VIOLATION => ": its cleanup.policy does not include delete",
            ErrorCode::OFFSET_OUT_OF_RANGE => ": that is past its last committed record",
            _ => "",
        };
        Error::from(code.because(format!("cannot delete the records of {name}-{index} before {}{why}", cut.offset)))
    };
    let topic = view.topic(name).filter(|it| it.id == cut.partition.topic).ok_or_else(|| Error::topic_deleted(name))?;
    let route = topic.partitions.get(index as usize).and_then(|state| view.route(state));
    let connection = cluster.connection(&route.ok_or_else(|| refuse(ErrorCode::LEADER_NOT_AVAILABLE))?);
    let request = DeleteRecordsRequest { partitions: vec![cut], timeout_ms: BROKER_TIMEOUT_MS };
    match call_while_alive::<DeleteRecordsResponse>(&connection, request).await?.partitions.first() {
        Some(result) if result.code.is_ok() => Ok(result.start_offset),
        result => Err(refuse(result.map_or(ErrorCode::UNKNOWN_SERVER_ERROR, |result| result.code))),
    }
}
