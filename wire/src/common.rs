//! The tables of `schemas/common.fbs`, which documents their fields.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::generated::common_generated as fb;
use crate::{BrokerId, ErrorCode, LeaderEpoch, PartitionEpoch, Refusal, TopicId};

tables! {
    #[derive(Copy, PartialOrd, Ord, Hash, Serialize, Deserialize)]
    pub struct PartitionId: PartitionIdArgs {
        topic: TopicId,
        index: i32,
    }

    #[derive(Copy, Serialize, Deserialize)]
    pub struct Placement: PlacementArgs {
        count: u64,
        brokers: u32,
    }

    pub struct Setting: SettingArgs {
        name: String,
        value: String,
    }

    #[derive(PartialOrd, Ord, Hash, Serialize, Deserialize)]
    pub struct Endpoint: EndpointArgs {
        host: String,
        port: u16,
    }

    pub struct PartitionState: PartitionStateArgs {
        index: i32,
        placement: Placement,
        leader: BrokerId,
        leader_epoch: LeaderEpoch,
        partition_epoch: PartitionEpoch,
        replicas: Vec<BrokerId>,
        isr: Vec<BrokerId>,
        elr: Vec<BrokerId>,
        min_isr: u32,
        adding: Vec<BrokerId>,
        removing: Vec<BrokerId>,
    }

    pub struct TopicState: TopicStateArgs {
        name: String,
        id: TopicId,
        settings: Vec<Setting>,
        partitions: Vec<PartitionState>,
    }

    pub struct ReplicaSet: ReplicaSetArgs {
        brokers: Vec<BrokerId>,
    }

    pub struct NewTopic: NewTopicArgs {
        name: String,
        partitions: i32,
        replication_factor: i16,
        settings: Vec<Setting>,
        assignments: Vec<ReplicaSet>,
        validate_only: bool,
    }
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.index)
    }
}

impl PartitionState {
    pub fn is_moving(&self) -> bool {
        !(self.adding.is_empty() && self.removing.is_empty())
    }

    /// A replica that is being added has never been counted on.
    pub fn is_under_replicated(&self) -> bool {
        self.replicas.iter().any(|id| !self.isr.contains(id) && !self.adding.contains(id))
    }

    /// The replicas that it has once its move, if any, is complete.
    pub fn target(&self) -> &[BrokerId] {
        &self.replicas[..self.replicas.len().saturating_sub(self.removing.len())]
    }
}

impl Placement {
    /// The owning shard on a broker that has `shards` of them.
    ///
    /// The leader is `count mod brokers`, so a plain `count mod shards` would leave some shards without leaders.
    pub fn shard(self, shards: u16) -> u16 {
        let (brokers, shards) = (u64::from(self.brokers.max(1)), u64::from(shards.max(1)));
        let (mut divisor, mut rest) = (brokers, shards);
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let cycle = brokers / divisor * shards;
        (self.count.wrapping_add(self.count / cycle) % shards) as u16
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not HOST:PORT")]
pub struct BadEndpoint(String);

impl std::str::FromStr for Endpoint {
    type Err = BadEndpoint;

    fn from_str(text: &str) -> Result<Self, BadEndpoint> {
        let bad = || BadEndpoint(text.to_owned());
        let (host, port) = text.trim().rsplit_once(':').ok_or_else(bad)?;
        let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(address) => address,
            None if host.contains([':', '/', ' ']) => return Err(bad()),
            None => host,
        };
        Ok(Self { host: host.to_owned(), port: port.parse().map_err(|_| bad())? })
    }
}

/// Kafka's rules, which also keep a topic's directories inside the data directory.
pub fn check_topic_name(name: &str) -> Result<(), Refusal> {
    let fault = if name.is_empty() {
        "is empty"
    } else if name.len() > 249 {
        "is longer than 249 characters"
    } else if name == "." || name == ".." {
        "cannot be '.' or '..'"
    } else if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
        "may hold only ASCII letters, digits, '.', '_' and '-'"
    } else {
        return Ok(());
    };
    let shown: String = name.chars().take(260).collect();
    Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(format!("the topic name {shown:?} {fault}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_brokers_leaderships_spread_evenly_over_its_shards() {
        for (brokers, shards) in [(3, 3), (3, 6), (2, 4), (3, 2), (4, 6), (1, 5)] {
            let mut led = vec![vec![0; shards as usize]; brokers as usize];
            for count in 0..u64::from(brokers) * u64::from(shards) * 12 {
                led[(count % u64::from(brokers)) as usize][Placement { count, brokers }.shard(shards) as usize] += 1;
            }
            assert!(led.iter().flatten().all(|&count| count == 12), "{brokers} brokers, {shards} shards: {led:?}");
        }
    }

    #[test]
    fn topic_names_cannot_leave_the_data_directory() {
        for name in ["", ".", "..", "../x", "a/b", "a b", "é", "a\0", &"x".repeat(250)] {
            assert_eq!(check_topic_name(name).unwrap_err().code, ErrorCode::INVALID_TOPIC_EXCEPTION, "{name:?}");
        }
        for name in ["a", "...", "A.b_c-9", &"x".repeat(249)] {
            assert_eq!(check_topic_name(name), Ok(()));
        }
    }

    #[test]
    fn endpoints_read_back_as_they_are_written() {
        for text in ["a.example:9092", "127.0.0.1:1", "[::1]:9092", ":9092"] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
        for text in ["host", "host:", "host:70000", "::1:9092", "http://host:1"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
