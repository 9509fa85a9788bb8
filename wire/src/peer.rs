//! The messages of `schemas/peer.fbs`, which documents their fields.

use bytes::Bytes;

use crate::generated::peer_generated as fb;
use crate::{
    BrokerEpoch, BrokerId, ClusterId, CoordinatorEpoch, Endpoint, ErrorCode, Incarnation, LeaderEpoch, Offset,
    PartitionEpoch, PartitionId, ProducerEpoch, ProducerId,
};

tables! {
    pub struct PeerChallenge: PeerChallengeArgs {
        broker: BrokerId,
        wanted: BrokerId,
        nonce: Bytes,
        uses_tls: bool,
        uses_secret: bool,
    }

    pub struct PeerProof: PeerProofArgs {
        mac: Bytes,
    }

    pub struct PeerHello: PeerHelloArgs {
        cluster_id: ClusterId,
        broker: BrokerId,
        incarnation: Incarnation,
        endpoint: Endpoint,
    }

    #[derive(Copy)]
    pub struct FollowPartition: FollowPartitionArgs {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        last_epoch: LeaderEpoch,
        end_offset: Offset,
        durable_offset: Offset,
        start_offset: Offset,
        cleaned_offset: Offset,
    }

    pub struct Follow: FollowArgs {
        broker_epoch: BrokerEpoch,
        partitions: Vec<FollowPartition>,
    }

    #[derive(Copy)]
    pub struct PartitionProgress: PartitionProgressArgs {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        durable_offset: Offset,
        start_offset: Offset,
        cleaned_offset: Offset,
    }

    pub struct Progress: ProgressArgs {
        credit_bytes: u32,
        partitions: Vec<PartitionProgress>,
    }

    #[derive(Copy)]
    pub struct ReplicatePartition: ReplicatePartitionArgs {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        high_watermark: Offset,
        length: u32,
        from_offset: Offset,
        start_offset: Offset,
        cleaned_everywhere: Offset,
    }

    pub struct Replicate: ReplicateArgs {
        partitions: Vec<ReplicatePartition>,
    }

    #[derive(Copy)]
    pub struct RefusedPartition: RefusedPartitionArgs {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        last_epoch: LeaderEpoch,
        end_offset: Offset,
        start_offset: Offset,
    }

    pub struct Refuse: RefuseArgs {
        partitions: Vec<RefusedPartition>,
    }

    #[derive(Copy)]
    pub struct IsrMember: IsrMemberArgs {
        broker: BrokerId,
        broker_epoch: BrokerEpoch,
    }

    pub struct IsrProposal: IsrProposalArgs {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        partition_epoch: PartitionEpoch,
        isr: Vec<IsrMember>,
    }

    #[derive(Copy)]
    pub struct LogEnd: LogEndArgs {
        partition: PartitionId,
        last_epoch: LeaderEpoch,
        end_offset: Offset,
    }

    pub struct OpenCalls: OpenCallsArgs {
        shard: u16,
    }

    #[derive(Copy)]
    pub struct MarkerCall: MarkerCallArgs {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        coordinator_epoch: CoordinatorEpoch,
        committed: bool,
        bumped: bool,
    }

    pub struct VerifyCall: VerifyCallArgs {
        transactional_id: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        topic: String,
        partition: PartitionId,
        add: bool,
    }

    pub struct WatermarksCall: WatermarksCallArgs {
        partitions: Vec<PartitionId>,
    }

    #[derive(Copy)]
    pub struct Watermark: WatermarkArgs {
        partition: PartitionId,
        offset: Offset,
    }

    pub struct Watermarks: WatermarksArgs {
        partitions: Vec<Watermark>,
    }

    pub struct CallOutcome: CallOutcomeArgs {
        code: ErrorCode,
        message: String,
    }
}

messages! {
    pub enum Handshake: PeerKind {
        Challenge(PeerChallenge),
        Hello(PeerHello),
        Proof(PeerProof),
    }
}

messages! {
    pub enum ToLeader: PeerKind {
        Follow(Follow),
        Progress(Progress),
    }
}

messages! {
    pub enum ToFollower: PeerKind {
        Replicate(Replicate),
        Refuse(Refuse),
    }
}

messages! {
    pub enum Opening: PeerKind {
        Calls(OpenCalls),
    }
}

messages! {
    pub enum Call: PeerKind {
        Marker(MarkerCall),
        Verify(VerifyCall),
        Watermarks(WatermarksCall),
    }
}

messages! {
    pub enum Reply: PeerKind {
        Outcome(CallOutcome),
        Watermarks(Watermarks),
    }
}
