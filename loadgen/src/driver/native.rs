//! Produces with Millrace's own client.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use anyhow::Result;
use millrace_client::{
    self as client, Admin, Delivery, GroupMetadata, Isolation, Offset, ProducerConfig, Record, SendError,
    TopicPartition, TransactionError,
};

use super::{Outgoing, Seat, Sent, memory_bytes};
use crate::workload::{Acks, Compression};

pub(crate) struct Producer {
    client: client::Producer,
    topics: Vec<String>,
}

/// A partition's records are answered in order, so only its oldest is watched.
#[derive(Default)]
pub(crate) struct Lanes {
    lanes: Vec<Lane>,
    /// The lanes that are not empty.
    busy: Vec<usize>,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<(Sent, Delivery)>,
    /// The oldest record has this task's waker.
    is_watched: bool,
}

impl Producer {
    pub async fn connect(seat: Seat) -> Result<Self> {
        let (transactional_id, Seat { brokers, workload, topics, .. }) = (seat.transactional_id(), seat);
        let config = ProducerConfig {
            acks: match workload.acks {
                Acks::None => client::Acks::None,
                Acks::Leader => client::Acks::Leader,
                Acks::All => client::Acks::All,
            },
            compression: match workload.compression {
                Compression::None => client::Compression::None,
                Compression::Gzip => client::Compression::Gzip,
                Compression::Snappy => client::Compression::Snappy,
                Compression::Lz4 => client::Compression::Lz4,
                Compression::Zstd => client::Compression::Zstd,
            },
            linger: workload.linger,
            batch_bytes: workload.batch_bytes,
            memory_bytes: memory_bytes(&workload),
            delivery_timeout: workload.delivery_timeout,
            create_topics: false,
            transactional_id,
            transaction_timeout: workload.transaction_timeout(),
            ..ProducerConfig::default()
        };
        let client = client::Producer::connect(&brokers, config).await?;
        for topic in &topics {
            client.partitions(topic).await?;
        }
        Ok(Self { client, topics })
    }
}

impl super::Producer for Producer {
    type Ticket = Delivery;
    type Unanswered = Lanes;

    async fn send(&self, outgoing: Outgoing<'_>) -> Result<Delivery, SendError> {
        let Outgoing { topic, index, key, value, timestamp_ms } = outgoing;
        let record = Record::to(&self.topics[topic]).partition(index as i32).value(value).timestamp(timestamp_ms);
        self.client.send(Record { key, ..record }).await
    }

    fn expect(Lanes { lanes, busy }: &mut Lanes, sent: Sent, delivery: Delivery) {
        if lanes.len() <= sent.partition {
            lanes.resize_with(sent.partition + 1, Lane::default);
        }
        let waiting = &mut lanes[sent.partition].waiting;
        if waiting.is_empty() {
            busy.push(sent.partition);
        }
        waiting.push_back((sent, delivery));
    }

    fn collect(
        &self,
        Lanes { lanes, busy }: &mut Lanes,
        context: &mut Context<'_>,
        mut answer: impl FnMut(Sent, Result<Offset, SendError>),
    ) {
        busy.retain(|&partition| {
            let lane = &mut lanes[partition];
            while let Some((sent, delivery)) = lane.waiting.front_mut() {
                let outcome = match delivery.outcome() {
                    Some(outcome) => outcome,
                    None if std::mem::replace(&mut lane.is_watched, true) => break,
                    None => match Pin::new(delivery).poll(context) {
                        Poll::Ready(outcome) => outcome,
                        Poll::Pending => break,
                    },
                };
                answer(*sent, outcome.map(|delivered| delivered.offset));
                lane.waiting.pop_front();
                lane.is_watched = false;
            }
            !lane.waiting.is_empty()
        });
    }
}

pub(crate) struct Transactor {
    producer: Producer,
    admin: Admin,
    member: GroupMetadata,
    partition: TopicPartition,
}

impl super::Transactor for Transactor {
    type Producer = Producer;

    async fn connect(seat: Seat) -> Result<Self> {
        Ok(Self {
            admin: Admin::connect(&seat.brokers).await?.with_isolation(Isolation::ReadCommitted),
            member: GroupMetadata::outside(Seat::name(&seat.topics, seat.producer)),
            partition: TopicPartition::new(seat.topics[0].as_str(), 0),
            producer: Producer::connect(seat).await?,
        })
    }

    fn producer(&self) -> &Producer {
        &self.producer
    }

    fn begin(&self) -> Result<(), TransactionError> {
        self.producer.client.begin_transaction()
    }

    async fn send_offset(&self, offset: Offset) -> Result<(), TransactionError> {
        self.producer.client.send_offsets(&self.member, &[(self.partition.clone(), offset.into())].into()).await
    }

    async fn end(&self, commit: bool) -> Result<(), TransactionError> {
        let client = &self.producer.client;
        if commit { client.commit_transaction().await } else { client.abort_transaction().await }
    }

    async fn stable_offset(&self) -> Result<Option<Offset>> {
        Ok(self.admin.committed_offsets(self.member.group()).await?.get(&self.partition).map(|it| it.offset))
    }
}
