//! Produces with Millrace's own client.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use anyhow::Result;
use millrace_client::{self as client, ClientConfig, Delivery, Offset, ProducerConfig, Record, SendError};

use super::{Outgoing, Sent, memory_bytes};
use crate::workload::{Acks, Compression, Workload};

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
    pub async fn connect(brokers: ClientConfig, workload: Workload, topics: Vec<String>) -> Result<Self> {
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
