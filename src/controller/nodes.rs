//! The quorum nodes that describe the cluster: their paths and their JSON. Fields are only ever added.

use std::collections::BTreeMap;

use millrace_wire::{
    BrokerEpoch, BrokerId, ControllerEpoch, DirectoryId, Endpoint, LeaderEpoch, PartitionEpoch, PartitionId, Placement,
    TopicId,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::quorum::{Op, Tree};

pub const CONTROLLER: &str = "/controller";
pub const CONTROLLER_EPOCH: &str = "/controller_epoch";
pub const BROKER_IDS: &str = "/brokers/ids";
pub const ADMITTED: &str = "/brokers/admitted";
pub const TOPICS: &str = "/brokers/topics";
pub const PLACED: &str = "/brokers/placed";
pub const DELETE_TOPICS: &str = "/admin/delete_topics";
pub const TOPIC_CONFIGS: &str = "/config/topics";
pub const PRODUCER_IDS: &str = "/producer_ids";

const FORMAT_VERSION: u32 = 1;

pub fn child(parent: &str, name: impl std::fmt::Display) -> String {
    format!("{parent}/{name}")
}

pub fn state_path(topic: &str, index: i32) -> String {
    format!("{TOPICS}/{topic}/partitions/{index}/state")
}

/// What the node at a path is about.
#[derive(Debug, PartialEq, Eq)]
pub enum Subject<'a> {
    Broker,
    Topic(&'a str),
    Partition(&'a str, i32),
}

impl<'a> Subject<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let under = |parent| path.strip_prefix(parent)?.strip_prefix('/');
        if under(BROKER_IDS).or_else(|| under(ADMITTED)).is_some() {
            return Some(Self::Broker);
        }
        let rest = under(TOPICS).or_else(|| under(DELETE_TOPICS))?;
        Some(match rest.split_once("/partitions/") {
            Some((topic, rest)) => Self::Partition(topic, rest.strip_suffix("/state")?.parse().ok()?),
            None => Self::Topic(rest),
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ControllerNode {
    pub brokerid: BrokerId,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EpochNode {
    pub controller_epoch: ControllerEpoch,
}

/// A broker's registration. Its broker epoch is the revision that created the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerNode {
    /// The addresses that clients are told, by listener name.
    pub listeners: BTreeMap<String, Endpoint>,
    pub peer: Endpoint,
    pub rack: Option<String>,
    pub shards: u16,
    pub directory: DirectoryId,
    /// Replicas that may lack records which they once stored, as sorted indexes by topic.
    pub lossy: BTreeMap<TopicId, Vec<i32>>,
}

impl BrokerNode {
    pub fn set_lossy(&mut self, partitions: &[PartitionId]) {
        self.lossy.clear();
        for partition in partitions {
            self.lossy.entry(partition.topic).or_default().push(partition.index);
        }
        self.lossy.values_mut().for_each(|indexes| indexes.sort_unstable());
    }

    pub fn reports_lossy(&self, partition: PartitionId) -> bool {
        self.lossy.get(&partition.topic).is_some_and(|indexes| indexes.binary_search(&partition.index).is_ok())
    }
}

/// The last registration of a broker that the partition states take account of.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdmittedNode {
    pub broker_epoch: BrokerEpoch,
    pub directory: DirectoryId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub replicas: Vec<BrokerId>,
    pub placement: Placement,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TopicNode {
    pub topic_id: TopicId,
    /// The request that made the topic.
    pub request: u64,
    pub partitions: Vec<Assignment>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ConfigNode {
    pub config: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeletionNode {
    pub topic_id: TopicId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateNode {
    pub leader: BrokerId,
    /// In assignment order, like `elr`.
    pub isr: Vec<BrokerId>,
    pub elr: Vec<BrokerId>,
    /// The minimum on which `elr` rests. It is stored, because brokers' defaults can differ.
    pub min_isr: u32,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub controller_epoch: ControllerEpoch,
}

/// How many partitions have been placed, or producer ids handed out.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CountNode {
    pub count: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read the quorum node {path}: {cause}. If a newer Millrace wrote it, upgrade this broker")]
pub struct BadNode {
    pub(super) path: String,
    pub(super) cause: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    node: T,
}

fn encode(node: &impl Serialize) -> String {
    serde_json::to_string(&Versioned { version: FORMAT_VERSION, node }).expect("nodes are plain data")
}

pub fn create(path: String, node: &impl Serialize) -> Op {
    Op::Create { path, value: encode(node), ephemeral: false }
}

pub fn create_ephemeral(path: String, node: &impl Serialize) -> Op {
    Op::Create { path, value: encode(node), ephemeral: true }
}

pub fn set(path: String, node: &impl Serialize) -> Op {
    Op::Set { path, value: encode(node), version: None }
}

/// Writes the node unless it has changed from what `tree` holds.
pub fn replace(tree: &Tree, path: &str, node: &impl Serialize) -> Op {
    match tree.get(path) {
        Some(old) => Op::Set { path: path.to_owned(), value: encode(node), version: Some(old.version) },
        None => create(path.to_owned(), node),
    }
}

/// An unreadable node is an error, because taking it for an absent one could discard a partition's history.
pub fn read<T: DeserializeOwned>(tree: &Tree, path: &str) -> Result<Option<T>, BadNode> {
    let Some(node) = tree.get(path) else { return Ok(None) };
    decode(&node.value).map(Some).map_err(|cause| BadNode { path: path.to_owned(), cause })
}

/// Zero until the first controller is elected.
pub fn controller_epoch(tree: &Tree) -> Result<ControllerEpoch, BadNode> {
    Ok(read::<EpochNode>(tree, CONTROLLER_EPOCH)?.unwrap_or_default().controller_epoch)
}

fn decode<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    match serde_json::from_str(json).map_err(|error| error.to_string())? {
        Versioned { version: FORMAT_VERSION, node } => Ok(node),
        Versioned { version, .. } => Err(format!("it has format version {version}, not {FORMAT_VERSION}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_its_subject() {
        assert_eq!(Subject::of(&state_path("partitions", 7)), Some(Subject::Partition("partitions", 7)));
        assert_eq!(Subject::of("/brokers/topics/a"), Some(Subject::Topic("a")));
        assert_eq!(Subject::of("/admin/delete_topics/a"), Some(Subject::Topic("a")));
        assert_eq!(Subject::of("/brokers/admitted/2"), Some(Subject::Broker));
        assert_eq!(Subject::of(PLACED), None);
    }

    #[test]
    fn added_fields_are_skipped_and_a_newer_format_is_refused() {
        assert_eq!(encode(&CountNode { count: 3 }), r#"{"version":1,"count":3}"#);
        assert_eq!(decode::<CountNode>(r#"{"version":1,"count":3,"later":true}"#).unwrap().count, 3);
        assert!(decode::<CountNode>(r#"{"version":2,"count":3}"#).unwrap_err().contains("format version 2"));
    }

    #[test]
    fn a_registration_carries_its_lossy_replicas() {
        let partition = |index| PartitionId { topic: TopicId(u128::MAX), index };
        let mut node = BrokerNode::default();
        node.set_lossy(&[partition(9), partition(2), partition(4)]);
        let node: BrokerNode = decode(&encode(&node)).unwrap();
        assert_eq!((0..12).filter(|&index| node.reports_lossy(partition(index))).collect::<Vec<_>>(), [2, 4, 9]);
    }
}
