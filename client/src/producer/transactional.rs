//! The calls of a producer that has a transactional id.

use std::sync::Arc;

use millrace_wire::txn::*;
use tokio::sync::{Mutex, MutexGuard};

use super::lane::Identity;
use super::transaction::Transaction;
use super::{Producer, ProducerConfig};
use crate::cluster::{Cluster, Coordinator};
use crate::{Error, GroupMetadata, Offsets, SendError, TransactionError, lock, millis};

pub(super) struct Coordinators {
    own: Coordinator,
    /// Of the group that last got offsets.
    group: Option<Coordinator>,
}

impl Coordinators {
    /// Takes the id from any earlier producer, and has that one's open transaction aborted.
    pub async fn claim(
        cluster: &Arc<Cluster>,
        config: &ProducerConfig,
    ) -> Result<Option<(Mutex<Self>, Transaction)>, Error> {
        let Some(id) = &config.transactional_id else { return Ok(None) };
        let own = Coordinator::of_transactions(cluster.clone(), id);
        let transaction_timeout_ms = millis(config.transaction_timeout).try_into().unwrap_or(i32::MAX);
        let request = InitTransactionsRequest { producer: Transactor::new(id), transaction_timeout_ms };
        let InitTransactionsResponse { producer_id, producer_epoch } = own.call(request, Ok).await?;
        Ok(Some((Self { own, group: None }.into(), Transaction::new((producer_id, producer_epoch)))))
    }

    fn transactor(&self, (producer_id, producer_epoch): Identity) -> Transactor {
        Transactor { transactional_id: self.own.key().into(), producer_id, producer_epoch }
    }
}

impl Producer {
    /// Opens a transaction, which takes every record that is sent until its commit or abort begins.
    pub fn begin_transaction(&self) -> Result<(), TransactionError> {
        self.transaction(Transaction::begin)
    }

    /// Makes the transaction commit these offsets for a group. Each is that of the next record to read.
    /// If this call fails or is dropped, the transaction can only be aborted.
    pub async fn send_offsets(&self, member: &GroupMetadata, offsets: &Offsets) -> Result<(), TransactionError> {
        let mut coordinators = self.coordinators().await?;
        if offsets.is_empty() {
            return Ok(());
        }
        let producer = coordinators.transactor(self.transaction(Transaction::add_offsets)?);
        // A commit usually follows, so the records may as well travel meanwhile.
        self.hurry();
        coordinators.group.take_if(|known| known.key() != member.group());
        let group =
            coordinators.group.get_or_insert_with(|| Coordinator::of_group(self.0.cluster.clone(), member.group()));
        let staged = group.stage(producer, member, offsets).await;
        self.transaction(|transaction| transaction.handle_offsets(staged))
    }

    /// Waits until every record is stored, and then until the decision is. It never commits if any `send` has failed.
    /// If this call is dropped or gives `Unknown`, make it again.
    pub async fn commit_transaction(&self) -> Result<(), TransactionError> {
        self.end_transaction(true).await
    }

    /// Fails the records that have no outcome yet, and hides those that are stored from `ReadCommitted` consumers.
    /// With no transaction open it does nothing. If this call is dropped or gives `Unknown`, make it again.
    pub async fn abort_transaction(&self) -> Result<(), TransactionError> {
        self.end_transaction(false).await
    }

    /// For `close`: readers would otherwise wait for the transaction's timeout.
    pub(super) async fn abandon_transaction(&self) -> Result<(), SendError> {
        if self.transaction(|transaction| Ok(transaction.is_under_way())) != Ok(true) {
            return Ok(());
        }
        Err(match self.abort_transaction().await {
            Ok(()) => SendError::NotWritten(Error::Invalid("closing the producer has aborted its transaction".into())),
            Err(error) => SendError::Unknown(error.cause().clone()),
        })
    }

    async fn end_transaction(&self, commit: bool) -> Result<(), TransactionError> {
        let coordinators = self.coordinators().await?;
        self.transaction(|transaction| transaction.close(commit))?;
        // The transaction has noted any failure, and `decide` reports it.
        let _ = self.flush().await;
        let Some(identity) = self.transaction(|transaction| transaction.decide(commit))? else { return Ok(()) };
        let request = EndTransactionRequest { producer: coordinators.transactor(identity), commit };
        let next = |response: EndTransactionResponse| Ok((response.producer_id, response.producer_epoch));
        let answer = coordinators.own.call(request, next).await;
        self.transaction(|transaction| transaction.handle_end(commit, answer))
    }

    /// Holding them keeps the calls of several tasks apart.
    async fn coordinators(&self) -> Result<MutexGuard<'_, Coordinators>, TransactionError> {
        Ok(self.0.coordinators.as_ref().ok_or_else(no_id)?.lock().await)
    }

    fn transaction<T>(
        &self,
        step: impl FnOnce(&mut Transaction) -> Result<T, TransactionError>,
    ) -> Result<T, TransactionError> {
        step(lock(&self.0.queues).transaction.as_mut().ok_or_else(no_id)?)
    }
}

fn no_id() -> TransactionError {
    TransactionError::Misuse(Error::Invalid("this producer has no transactions: set its transactional_id".into()))
}
