//! What only a broker itself knows: its logs and its settings.

use std::collections::BTreeMap;

use millrace_wire::client::{BrokerInfo, BrokerStatusRequest, BrokerStatusResponse, MetadataRequest, ReplicaStatus};
use millrace_wire::settings::{DescribeSettingsRequest, DescribeSettingsResponse, SettingInForce};
use millrace_wire::{BrokerId, PartitionId};
use tokio::task::JoinSet;

use super::{Admin, Owner};
use crate::Error;
use crate::cluster::call_while_alive;
use crate::connection::Route;

/// The replicas of each broker that answered.
#[derive(Clone, Debug, Default)]
pub struct Logs(BTreeMap<BrokerId, BTreeMap<PartitionId, ReplicaStatus>>);

impl Logs {
    pub fn get(&self, broker: BrokerId, partition: PartitionId) -> Option<&ReplicaStatus> {
        self.0.get(&broker)?.get(&partition)
    }

    /// None if the broker did not answer.
    pub fn size_bytes(&self, broker: BrokerId) -> Option<u64> {
        Some(self.0.get(&broker)?.values().map(|replica| replica.size_bytes).sum())
    }
}

impl Admin {
    /// The live brokers.
    pub async fn brokers(&self) -> Result<Vec<BrokerInfo>, Error> {
        Ok(self.cluster.metadata(&MetadataRequest::default()).await?.brokers)
    }

    /// The offsets and size of every replica on these brokers. One that is down or frozen is left out.
    pub async fn logs(&self, brokers: &[BrokerInfo]) -> Logs {
        let mut calls = JoinSet::new();
        for broker in brokers {
            let connection = self.cluster.connection(&Route { endpoint: broker.endpoint.clone(), shard: None });
            let limit = self.cluster.call_timeout();
            calls.spawn(async move {
                let call = call_while_alive(&connection, BrokerStatusRequest { with_replicas: true });
                tokio::time::timeout(limit, call).await.ok()?.ok()
            });
        }
        let by_partition = |BrokerStatusResponse { broker, replicas, .. }| {
            (broker, replicas.into_iter().map(|replica| (replica.partition, replica)).collect())
        };
        Logs(calls.join_all().await.into_iter().flatten().map(by_partition).collect())
    }

    /// Every setting of a topic or a broker. For the cluster, only those that were given at run time.
    pub async fn settings(&self, owner: Owner<'_>) -> Result<Vec<SettingInForce>, Error> {
        let (topic, broker) = owner.on_the_wire();
        let request = DescribeSettingsRequest { topic, broker };
        let mut response: DescribeSettingsResponse = match owner {
            Owner::Broker(id) => {
                let brokers = self.brokers().await?;
                let broker = brokers.iter().find(|broker| broker.id == id);
                let broker = broker.ok_or_else(|| Error::Invalid(format!("no broker with the id {id} is running")))?;
                self.ask_broker(&broker.endpoint, request).await?
            }
            Owner::Topic(name) => {
                // Or the lack of the topic would be retried.
                self.describe_topic(name).await?;
                self.cluster.ask(request).await?
            }
            Owner::Cluster => self.cluster.ask(request).await?,
        };
        response.settings.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(response.settings)
    }
}
