//! A transactional producer and a committed reader, request by request.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use bytes::Bytes;
use millrace::log::now_ms;
use millrace_wire::batch::{self, BatchBuilder, Compression, Origin, Records, Visibility};
use millrace_wire::client::*;
use millrace_wire::group::{FindCoordinatorRequest, FindCoordinatorResponse};
use millrace_wire::txn::*;
use millrace_wire::{ErrorCode, PartitionId};

use super::{Cluster, Topic, eventually, fetch_request, produce_request, wait_for};

pub const ONE_COORDINATOR: &str = "transaction.state.log.num.partitions=1";

/// It writes to each topic's first partition.
pub struct Transacting {
    pub producer: Transactor,
    sequences: BTreeMap<PartitionId, i32>,
}

impl Transacting {
    #[track_caller]
    pub fn init(cluster: &Cluster, id: &str) -> Self {
        let mut this = Self { producer: Transactor::new(id), sequences: BTreeMap::new() };
        let request = InitTransactionsRequest { producer: this.producer.clone(), transaction_timeout_ms: 600_000 };
        let given: InitTransactionsResponse = this.ask(cluster, request.into());
        (this.producer.producer_id, this.producer.producer_epoch) = (given.producer_id, given.producer_epoch);
        this
    }

    #[track_caller]
    fn ask<T: TryFrom<Response, Error = Response>>(&self, cluster: &Cluster, request: Request) -> T {
        eventually("the coordinator's answer", || {
            let find = FindCoordinatorRequest { key: self.producer.transactional_id.clone(), transactional: true };
            cluster.try_connect(cluster.call::<FindCoordinatorResponse>(find)?.broker)?.call(request.clone())
        })
    }

    /// Its next batch. A value's first byte is its key.
    pub fn batch(&mut self, topic: &Topic, value: &str) -> Vec<u8> {
        let (mut builder, Transactor { producer_id, producer_epoch, .. }) =
            (BatchBuilder::new(), self.producer.clone());
        builder.push(now_ms(), Some(&value.as_bytes()[..1]), Some(value.as_bytes()), &[]);
        builder.set_transactional();
        let next = self.sequences.entry(topic.partition(0)).or_default();
        let base_sequence = std::mem::replace(next, *next + 1);
        builder.finish(Compression::None, Origin { producer_id, producer_epoch, base_sequence }).into()
    }

    pub fn request(&self, topic: &Topic, batch: &[u8]) -> ProduceRequest {
        let transactional_id = Some(self.producer.transactional_id.clone());
        ProduceRequest { transactional_id, ..produce_request(Acks::All, &[(topic.partition(0), batch)]) }
    }

    #[track_caller]
    pub fn write(&mut self, cluster: &Cluster, topic: &Topic, value: &str) {
        let batch = self.batch(topic, value);
        let send = || {
            let (mut response, _) =
                topic.leader(cluster, 0)?.exchange::<ProduceResponse>(self.request(topic, &batch), &batch)?;
            Ok(response.partitions.remove(0))
        };
        let result = wait_for("an acknowledgement", send, |result| !result.code.is_retriable());
        assert_eq!(result.code, ErrorCode::NONE, "{result:?}");
    }

    /// Returns once it is complete, since a coordinator that took over before would repeat the markers.
    #[track_caller]
    pub fn end(&mut self, cluster: &Cluster, commit: bool) {
        let request = EndTransactionRequest { producer: self.producer.clone(), commit };
        let given: EndTransactionResponse = self.ask(cluster, request.into());
        (self.producer.producer_id, self.producer.producer_epoch) = (given.producer_id, given.producer_epoch);
        self.sequences.clear();
        let describe = DescribeTransactionsRequest { transactional_ids: vec![self.producer.transactional_id.clone()] };
        let look = || Ok(self.ask::<DescribeTransactionsResponse>(cluster, describe.clone().into()));
        wait_for("the markers", look, |described| described.transactions[0].state.starts_with("Complete"));
    }

    #[track_caller]
    pub fn run(&mut self, cluster: &Cluster, topic: &Topic, value: &str, commit: bool) {
        self.write(cluster, topic, value);
        self.end(cluster, commit);
    }
}

pub fn shown(batches: Bytes, aborted: Vec<AbortedTransaction>) -> Vec<String> {
    let mut visibility = Visibility::new(aborted);
    let batches = batch::split(batches).map(Result::unwrap).filter(|(header, batch)| visibility.shows(header, batch));
    let values = batches.flat_map(|(_, batch)| Records::new(&batch).unwrap()).map(|record| record.unwrap().value);
    values.map(|value| String::from_utf8(value.unwrap().into()).unwrap()).collect()
}

impl Topic {
    /// What a committed reader is shown of the first partition, once its last stable offset is `stable`.
    #[track_caller]
    pub fn committed(&self, cluster: &Cluster, stable: i64) -> Vec<String> {
        eventually("the last stable offset", || {
            let (mut leader, mut found) = (self.leader(cluster, 0)?, Vec::new());
            let mut from = leader.list_offset(self.partition(0), EARLIEST)?.offset.0;
            loop {
                let request = FetchRequest { read_committed: true, ..fetch_request(&[self.partition(0)], from) };
                let (mut response, batches) = leader.exchange::<FetchResponse>(request, &[])?;
                let result = response.partitions.remove(0);
                ensure!(result.code.is_ok() && result.last_stable_offset.0 == stable, "{result:?}");
                let Some(last) = batch::split(batches.clone()).last() else { return Ok(found) };
                from = last?.0.next_offset().0;
                assert!(from <= stable, "a batch reaches past the last stable offset");
                found.extend(shown(batches, result.aborted));
            }
        })
    }
}
