//! The requests that show and change the quorum's voters.

use crate::{BrokerId, DirectoryId, ErrorCode};

structs! {
    pub struct DescribeQuorumRequest {
        topics: Vec<QuorumTopic>,
    }

    pub struct QuorumTopic {
        name: String,
        partitions: Vec<QuorumPartition>,
    }

    pub struct QuorumPartition {
        index: i32,
    }

    pub struct DescribeQuorumResponse {
        code: ErrorCode,
        message: Option<String> [2..],
        topics: Vec<DescribedQuorumTopic>,
        nodes: Vec<QuorumNode> [2..],
    }

    pub struct DescribedQuorumTopic {
        name: String,
        partitions: Vec<DescribedQuorum>,
    }

    pub struct DescribedQuorum {
        index: i32,
        code: ErrorCode,
        message: Option<String> [2..],
        leader: BrokerId,
        leader_epoch: i32,
        high_watermark: i64,
        voters: Vec<QuorumReplica>,
        observers: Vec<QuorumReplica>,
    }

    pub struct QuorumReplica {
        id: BrokerId,
        directory: DirectoryId [2..],
        log_end_offset: i64,
        last_fetch_timestamp: i64 [1..] = -1,
        last_caught_up_timestamp: i64 [1..] = -1,
    }

    pub struct QuorumNode {
        id: BrokerId,
        listeners: Vec<QuorumListener>,
    }

    pub struct QuorumListener {
        name: String,
        host: String,
        port: u16,
    }

    pub struct AddRaftVoterRequest {
        cluster_id: Option<String>,
        timeout_ms: i32,
        id: BrokerId,
        directory: DirectoryId,
        listeners: Vec<QuorumListener>,
    }

    pub struct RemoveRaftVoterRequest {
        cluster_id: Option<String>,
        id: BrokerId,
        directory: DirectoryId,
    }

    pub struct RaftVoterResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        message: Option<String>,
    }
}
