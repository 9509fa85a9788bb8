//! The messages of `schemas/controller.fbs`, which documents their fields.

use crate::generated::controller_generated as fb;
use crate::peer::{IsrProposal, LogEnd};
use crate::{
    BrokerEpoch, BrokerId, ControllerEpoch, Endpoint, ErrorCode, NewTopic, PartitionId, Placement, Revision, TopicId,
    TopicState,
};

tables! {
    #[derive(Copy)]
    pub struct PlacedPartition: PlacedPartitionArgs {
        partition: PartitionId,
        placement: Placement,
    }

    pub struct BrokerAddresses: BrokerAddressesArgs {
        id: BrokerId,
        endpoint: Endpoint,
        peer: Endpoint,
        rack: Option<String>,
        shards: u16,
    }

    pub struct DeletedTopic: DeletedTopicArgs {
        id: TopicId,
    }

    pub struct UpdateMetadata: UpdateMetadataArgs {
        revision: Revision,
        full: bool,
        brokers: Vec<BrokerAddresses>,
        topics: Vec<TopicState>,
        deleted: Vec<DeletedTopic>,
    }

    pub struct Commands: CommandsArgs {
        controller_epoch: ControllerEpoch,
        broker_epoch: BrokerEpoch,
        sequence: u64,
        stop_replica: Vec<PlacedPartition>,
        leader_and_isr: Vec<TopicState>,
        update_metadata: UpdateMetadata,
        query_log_ends: Vec<PlacedPartition>,
    }

    pub struct CommandsTaken: CommandsTakenArgs {
        controller_epoch: ControllerEpoch,
        sequence: u64,
    }

    pub struct ReplicasDeleted: ReplicasDeletedArgs {
        partitions: Vec<PartitionId>,
    }

    pub struct LogEnds: LogEndsArgs {
        controller_epoch: ControllerEpoch,
        sequence: u64,
        ends: Vec<LogEnd>,
    }

    pub struct AlterIsr: AlterIsrArgs {
        proposals: Vec<IsrProposal>,
    }

    pub struct IsrRefused: IsrRefusedArgs {
        proposals: Vec<IsrProposal>,
    }

    pub struct CreateTopic: CreateTopicArgs {
        request: u64,
        topic: NewTopic,
    }

    pub struct DeleteTopic: DeleteTopicArgs {
        request: u64,
        id: TopicId,
    }

    pub struct TopicAnswer: TopicAnswerArgs {
        request: u64,
        code: ErrorCode,
        message: String,
        id: TopicId,
    }
}

messages! {
    pub enum ToController: ControllerKind {
        CommandsTaken(CommandsTaken),
        ReplicasDeleted(ReplicasDeleted),
        LogEnds(LogEnds),
        AlterIsr(AlterIsr),
        CreateTopic(CreateTopic),
        DeleteTopic(DeleteTopic),
    }
}

messages! {
    pub enum FromController: ControllerKind {
        Commands(Commands),
        IsrRefused(IsrRefused),
        TopicAnswer(TopicAnswer),
    }
}
