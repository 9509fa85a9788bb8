//! The messages of `schemas/controller.fbs`, which documents their fields.

use flatbuffers::FlatBufferBuilder;

use crate::access::AccessChange;
use crate::admin::{AdminRequest, AdminResponse};
use crate::generated::controller_generated as fb;
use crate::peer::{IsrProposal, LogEnd};
use crate::quorum::QuorumMessage;
use crate::{
    BrokerEpoch, BrokerId, ControllerEpoch, DecodeError, Endpoint, ErrorCode, Message, NewTopic, PartitionId,
    Placement, Revision, Setting, TopicId, TopicState,
};

tables! {
    #[derive(Copy)]
    pub struct PlacedPartition: PlacedPartitionArgs {
        partition: PartitionId,
        placement: Placement,
    }

    pub struct NamedEndpoint: NamedEndpointArgs {
        name: String,
        endpoint: Endpoint,
    }

    pub struct BrokerAddresses: BrokerAddressesArgs {
        id: BrokerId,
        listeners: Vec<NamedEndpoint>,
        peer: Endpoint,
        rack: Option<String>,
        shards: u16,
        holds_partitions: bool,
        shutting_down: bool,
    }

    pub struct BrokerSettings: BrokerSettingsArgs {
        broker: BrokerId,
        settings: Vec<Setting>,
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
        settings: Vec<BrokerSettings>,
        unclean_elections: u64,
        access: AccessChange,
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
        revision: Revision,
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

    pub struct Administer: AdministerArgs {
        request: u64,
        admin: AdminRequest,
    }

    pub struct Administered: AdministeredArgs {
        request: u64,
        response: AdminResponse,
    }

    pub struct IdInUse: IdInUseArgs {
        holder: Endpoint,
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
        Administer(Administer),
    }
}

messages! {
    pub enum FromController: ControllerKind {
        Commands(Commands),
        IsrRefused(IsrRefused),
        TopicAnswer(TopicAnswer),
        IdInUse(IdInUse),
        Administered(Administered),
    }
}

/// Everything that travels on a control link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ControlMessage {
    Quorum(QuorumMessage),
    ToController(ToController),
    FromController(FromController),
}

impl Message for ControlMessage {
    fn kind(&self) -> u16 {
        match self {
            Self::Quorum(message) => message.kind(),
            Self::ToController(message) => message.kind(),
            Self::FromController(message) => message.kind(),
        }
    }

    fn build(&self, builder: &mut FlatBufferBuilder<'_>) {
        match self {
            Self::Quorum(message) => message.build(builder),
            Self::ToController(message) => message.build(builder),
            Self::FromController(message) => message.build(builder),
        }
    }

    fn decode(kind: u16, body: &[u8]) -> Result<Self, DecodeError> {
        let mut result = QuorumMessage::decode(kind, body).map(Self::Quorum);
        if let Err(DecodeError::UnknownKind(_)) = result {
            result = ToController::decode(kind, body).map(Self::ToController);
        }
        if let Err(DecodeError::UnknownKind(_)) = result {
            result = FromController::decode(kind, body).map(Self::FromController);
        }
        result
    }
}
