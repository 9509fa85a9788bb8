//! The native requests about transactions, but for their offsets.

use std::rc::Rc;

use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::CoordinatorEpoch;
use millrace_wire::batch::Marker;
use millrace_wire::client::Request;
use millrace_wire::txn::*;

use super::groups::later;
use crate::broker::caller::Caller;
use crate::coordination::Answer;
use crate::txn;

/// Gives back any other request.
pub async fn start(caller: Rc<Caller>, request: Request) -> Result<BoxedLocal<Answer>, Request> {
    let request = match request {
        Request::InitTransactions(request) => txn::Request::Init(request),
        Request::EndTransaction(request) => txn::Request::End { request, bumps: true },
        Request::AbortTransaction(AbortTransactionRequest { transactional_id, producer_id, producer_epoch }) => {
            txn::Request::Abort(Transactor { transactional_id, producer_id, producer_epoch })
        }
        Request::AbortOnPartition(AbortOnPartitionRequest { partition, producer_id, producer_epoch }) => {
            let marker =
                Marker { producer_id, producer_epoch, coordinator_epoch: CoordinatorEpoch::NONE, committed: false };
            return Ok(later(async move {
                caller.write_marker(partition, marker).await.map(|()| AbortOnPartitionResponse {})
            }));
        }
        Request::DescribeTransactions(DescribeTransactionsRequest { transactional_ids: ids }) => {
            return Ok(later(async move {
                Ok(DescribeTransactionsResponse { transactions: caller.describe_transactions(&ids).await })
            }));
        }
        Request::ListTransactions(request) => return Ok(later(async move { caller.list_transactions(request).await })),
        other => return Err(other),
    };
    Ok(caller.transact(request).await.boxed_local())
}
