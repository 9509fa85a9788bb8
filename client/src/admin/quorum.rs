//! The quorum's voters, and copies of its state.

use millrace_wire::client::{
    ChangeVoterRequest, QuorumDescribeRequest, QuorumExportRequest, QuorumExportResponse, QuorumStatusResponse,
};
use millrace_wire::{BrokerId, ErrorCode};

use super::Admin;
use crate::Error;
use crate::cluster::BROKER_TIMEOUT_MS;

impl Admin {
    /// Makes a running broker a voter, and returns once it has caught up and votes. After a timeout the change may
    /// still be under way, and calling again waits for it.
    pub async fn add_voter(&self, broker: BrokerId) -> Result<(), Error> {
        self.change_voter(broker, true, ErrorCode::DUPLICATE_VOTER).await
    }

    /// The broker need not be running. If it is, it carries on without a vote.
    pub async fn remove_voter(&self, broker: BrokerId) -> Result<(), Error> {
        self.change_voter(broker, false, ErrorCode::VOTER_NOT_FOUND).await
    }

    /// The quorum's current state, with how far each broker's log has got. Needs a majority of the voters.
    pub async fn describe_quorum(&self) -> Result<QuorumStatusResponse, Error> {
        self.cluster.ask(QuorumDescribeRequest { timeout_ms: BROKER_TIMEOUT_MS }).await
    }

    /// The contents of a file for `millrace quorum recover --from`. Needs a majority of the voters.
    pub async fn export_quorum(&self) -> Result<QuorumExportResponse, Error> {
        self.cluster.ask(QuorumExportRequest { timeout_ms: BROKER_TIMEOUT_MS }).await
    }

    async fn change_voter(&self, broker: BrokerId, add: bool, done_already: ErrorCode) -> Result<(), Error> {
        let request = ChangeVoterRequest { broker, add, timeout_ms: BROKER_TIMEOUT_MS };
        self.change::<QuorumStatusResponse>(request.into(), Some(done_already)).await.map(drop)
    }
}
