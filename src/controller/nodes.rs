//! The quorum nodes that describe the cluster: their paths and their JSON. Fields are only ever added.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::admin::AdminResult;
use millrace_wire::{
    BrokerEpoch, BrokerId, ControllerEpoch, DirectoryId, Endpoint, ErrorCode, LeaderEpoch, PartitionEpoch, PartitionId,
    Placement, Setting, TopicId,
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
pub const UNCLEAN_COUNT: &str = "/brokers/unclean_elections";
pub const REASSIGNMENTS: &str = "/admin/reassign_partitions";
pub const PREFERRED_ELECTION: &str = "/admin/preferred_replica_election";
pub const UNCLEAN_ELECTION: &str = "/admin/unclean_election";
pub const DELETE_TOPICS: &str = "/admin/delete_topics";
pub const DELETE_REPLICAS: &str = "/admin/delete_replicas";
pub const ANSWERS: &str = "/admin/answers";
pub const CLUSTER_CONFIG: &str = "/config/cluster";
pub const BROKER_CONFIGS: &str = "/config/brokers";
pub const TOPIC_CONFIGS: &str = "/config/topics";
pub const PRODUCER_IDS: &str = "/producer_ids";
pub const ACCESS: &str = "/access";
pub const ACLS: &str = "/access/acls";
pub const QUOTAS: &str = "/access/quotas";
pub const INITIAL_USERS: &str = "/access/initial_users";
/// The values under it are never shown to a client.
pub const SECRETS: &str = "/access/secrets";

const FORMAT_VERSION: u32 = 1;

pub fn child(parent: &str, name: impl std::fmt::Display) -> String {
    format!("{parent}/{name}")
}

pub fn state_path(topic: &str, index: i32) -> String {
    format!("{TOPICS}/{topic}/partitions/{index}/state")
}

pub fn move_path(topic: &str, index: i32) -> String {
    format!("{REASSIGNMENTS}/{topic}/{index}")
}

pub fn removal_path(PartitionId { topic, index }: PartitionId, broker: BrokerId) -> String {
    format!("{DELETE_REPLICAS}/{topic}/{index}/{broker}")
}

/// What the node at a path is about.
#[derive(Debug, PartialEq, Eq)]
pub enum Subject<'a> {
    Broker,
    /// Of one broker or of all.
    Settings,
    Topic(&'a str),
    TopicSettings(&'a str),
    /// Its state or its move.
    Partition(&'a str, i32),
    Removal,
    Elections,
    /// A user, an ACL or a quota.
    Access,
}

impl<'a> Subject<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let under = |parent| path.strip_prefix(parent)?.strip_prefix('/');
        Some(if let Some(rest) = under(TOPICS) {
            match rest.split_once("/partitions/") {
                Some((topic, rest)) => Self::Partition(topic, rest.strip_suffix("/state")?.parse().ok()?),
                None => Self::Topic(rest),
            }
        } else if let Some((topic, index)) = under(REASSIGNMENTS).and_then(|rest| rest.split_once('/')) {
            Self::Partition(topic, index.parse().ok()?)
        } else if under(BROKER_IDS).or(under(ADMITTED)).is_some() {
            Self::Broker
        } else if under(DELETE_TOPICS).or(under(DELETE_REPLICAS)).is_some() {
            Self::Removal
        } else if path == CLUSTER_CONFIG || under(BROKER_CONFIGS).is_some() {
            Self::Settings
        } else if [PREFERRED_ELECTION, UNCLEAN_ELECTION, UNCLEAN_COUNT].contains(&path) {
            Self::Elections
        } else if under(ACCESS).is_some() {
            Self::Access
        } else {
            Self::TopicSettings(under(TOPIC_CONFIGS)?)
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
    pub holds_partitions: bool,
    pub shutting_down: bool,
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
    pub holds_partitions: bool,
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
    /// While some of them move, their states say where they are.
    pub partitions: Vec<Assignment>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ConfigNode {
    pub config: BTreeMap<String, String>,
}

impl From<&[Setting]> for ConfigNode {
    fn from(settings: &[Setting]) -> Self {
        Self { config: settings.iter().map(|setting| (setting.name.clone(), setting.value.clone())).collect() }
    }
}

impl From<ConfigNode> for Vec<Setting> {
    fn from(node: ConfigNode) -> Self {
        node.config.into_iter().map(|(name, value)| Setting { name, value }).collect()
    }
}

/// Replicas that a broker has yet to remove.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemovalNode {
    pub broker: BrokerId,
    pub topic_id: TopicId,
    /// By index.
    pub partitions: Vec<(i32, Placement)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MoveNode {
    /// The replicas from before the move, whatever targets it has had since.
    pub original: Vec<BrokerId>,
    pub target: Vec<BrokerId>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ElectionNode {
    pub partitions: BTreeMap<TopicId, BTreeSet<i32>>,
}

impl ElectionNode {
    pub fn ids(self) -> BTreeSet<PartitionId> {
        let ids =
            |(topic, indexes): (_, BTreeSet<_>)| indexes.into_iter().map(move |index| PartitionId { topic, index });
        self.partitions.into_iter().flat_map(ids).collect()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AnswerNode {
    /// The topic, partition, error code and message of each item.
    results: Vec<(String, i32, i16, String)>,
}

impl From<Vec<AdminResult>> for AnswerNode {
    fn from(results: Vec<AdminResult>) -> Self {
        Self { results: results.into_iter().map(|it| (it.topic, it.index, it.code.0, it.message)).collect() }
    }
}

impl From<AnswerNode> for Vec<AdminResult> {
    fn from(node: AnswerNode) -> Self {
        let result = |(topic, index, code, message)| AdminResult { topic, index, code: ErrorCode(code), message };
        node.results.into_iter().map(result).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateNode {
    pub leader: BrokerId,
    /// During a move: its target, then `removing`.
    pub replicas: Vec<BrokerId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adding: Vec<BrokerId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removing: Vec<BrokerId>,
    /// In the order of `replicas`, like `elr`.
    pub isr: Vec<BrokerId>,
    pub elr: Vec<BrokerId>,
    /// The minimum on which `elr` rests. It is stored, because brokers' defaults can differ.
    pub min_isr: u32,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub controller_epoch: ControllerEpoch,
}

/// How many partitions have been placed, producer ids handed out, or unclean elections held.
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

/// With everything under it. It need not exist.
pub fn delete(path: String) -> Op {
    Op::Delete { path, version: None }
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

/// The children of `parent`, which are named by broker id.
pub fn read_by_broker<T: DeserializeOwned>(tree: &Tree, parent: &str) -> Result<BTreeMap<BrokerId, T>, BadNode> {
    let ids = tree.children(parent).into_iter().filter_map(|name| name.parse().ok().map(BrokerId));
    ids.filter_map(|id| read(tree, &child(parent, id)).map(|node| Some((id, node?))).transpose()).collect()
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
        assert_eq!(Subject::of(&move_path("a", 3)), Some(Subject::Partition("a", 3)));
        assert_eq!(Subject::of("/config/topics/cluster"), Some(Subject::TopicSettings("cluster")));
        assert_eq!(Subject::of("/admin/delete_topics/a/0f/2"), Some(Subject::Removal));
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
