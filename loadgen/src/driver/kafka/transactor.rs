//! Transactions with librdkafka, whose calls for them all wait.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_client::{Error, Isolation, Offset, TransactionError};
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerGroupMetadata};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::producer::{BaseProducer, Producer as _};

use super::{Producer, blocking, create, level};
use crate::driver::{self, Seat};

pub(crate) struct Transactor {
    producer: Producer,
    /// It never joins its group.
    asker: Arc<BaseConsumer>,
    member: Arc<ConsumerGroupMetadata>,
    topic: String,
    call_timeout: Duration,
}

impl Transactor {
    async fn call(
        &self,
        call: impl FnOnce(&BaseProducer, Duration) -> KafkaResult<()> + Send + 'static,
    ) -> Result<(), TransactionError> {
        let (link, timeout) = (self.producer.link.clone(), self.call_timeout);
        blocking(move || Ok(call(&link.client, timeout).map_err(classify))).await.map_err(TransactionError::Fatal)?
    }
}

impl driver::Transactor for Transactor {
    type Producer = Producer;

    async fn connect(seat: Seat) -> Result<Self> {
        let own = [("group.id", Seat::name(&seat.topics, seat.producer)), level(Isolation::ReadCommitted)];
        let asker: BaseConsumer = create(&seat.brokers, &own, &seat.workload.client_settings)?;
        let transactor = Self {
            member: asker.group_metadata().context("librdkafka has no metadata for a group")?.into(),
            asker: asker.into(),
            topic: seat.topics[0].clone(),
            call_timeout: seat.brokers.call_timeout,
            producer: Producer::connect(seat).await?,
        };
        // The first call may have to wait until the cluster has made its topic for transactions.
        transactor.call(|client, timeout| client.init_transactions(4 * timeout)).await?;
        Ok(transactor)
    }

    fn producer(&self) -> &Producer {
        &self.producer
    }

    fn begin(&self) -> Result<(), TransactionError> {
        self.producer.link.client.begin_transaction().map_err(classify)
    }

    async fn send_offset(&self, offset: Offset) -> Result<(), TransactionError> {
        let (topic, member) = (self.topic.clone(), self.member.clone());
        self.call(move |client, timeout| {
            let mut offsets = TopicPartitionList::new();
            offsets.add_partition_offset(&topic, 0, rdkafka::Offset::Offset(offset.0))?;
            client.send_offsets_to_transaction(&offsets, &member, timeout)
        })
        .await
    }

    async fn end(&self, commit: bool) -> Result<(), TransactionError> {
        let end = if commit { BaseProducer::commit_transaction::<Duration> } else { BaseProducer::abort_transaction };
        self.call(end).await
    }

    async fn stable_offset(&self) -> Result<Option<Offset>> {
        let (asker, topic, timeout) = (self.asker.clone(), self.topic.clone(), self.call_timeout);
        let ask = move || -> KafkaResult<_> {
            let mut asked = TopicPartitionList::new();
            asked.add_partition(&topic, 0);
            let found = asker.committed_offsets(asked, timeout)?;
            let entry = found.find_partition(&topic, 0);
            Ok(match entry.map(|entry| entry.error().map(|()| entry.offset())).transpose()? {
                Some(rdkafka::Offset::Offset(offset)) => Some(Offset(offset)),
                _ => None,
            })
        };
        Ok(tokio::task::spawn_blocking(ask).await??)
    }
}

fn classify(error: KafkaError) -> TransactionError {
    let cause = Error::Connection(error.to_string());
    match error {
        KafkaError::Transaction(error) if error.txn_requires_abort() => TransactionError::Abortable(cause),
        KafkaError::Transaction(error) if error.is_retriable() => TransactionError::Unknown(cause),
        _ => TransactionError::Fatal(cause),
    }
}
