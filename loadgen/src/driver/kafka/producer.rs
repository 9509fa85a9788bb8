//! Produces with librdkafka, set up as the native producer is.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use anyhow::Result;
use millrace_client::{Error, Offset, SendError};
use rdkafka::producer::{BaseProducer, Producer as _};
use rdkafka::types::RDKafkaErrorCode as Code;

use super::raw::Link;
use super::{blocking, create};
use crate::driver::{self, Outgoing, Seat, Sent, memory_bytes};
use crate::payload::Stamp;
use crate::workload::{Acks, name_of};

/// Room for the headers of a request, a batch and a record.
const OVERHEAD_BYTES: usize = 4096;

pub(crate) struct Producer {
    pub(super) link: Arc<Link<BaseProducer>>,
    /// Of each topic.
    partitions: usize,
    /// `send` waits for `collect` to make room.
    is_full: AtomicBool,
}

impl Producer {
    pub async fn connect(seat: Seat) -> Result<Self> {
        let (transactional_id, Seat { brokers, workload, topics, .. }) = (seat.transactional_id(), seat);
        let mut own = vec![
            ("acks", name_of(&workload.acks)),
            ("enable.idempotence", (workload.acks == Acks::All).to_string()),
            ("compression.type", name_of(&workload.compression)),
            ("linger.ms", (workload.linger.as_secs_f64() * 1e3).to_string()),
            ("batch.size", workload.batch_bytes.to_string()),
            ("batch.num.messages", "1000000".to_owned()),
            ("message.max.bytes", (workload.batch_bytes.max(workload.size) + OVERHEAD_BYTES).to_string()),
            ("queue.buffering.max.kbytes", memory_bytes(&workload).div_ceil(1024).to_string()),
            ("queue.buffering.max.messages", "0".to_owned()),
            ("delivery.timeout.ms", workload.delivery_timeout.as_millis().to_string()),
            ("enable.sparse.connections", "false".to_owned()),
        ];
        if let Some(id) = transactional_id {
            // librdkafka allows a record no longer than its transaction.
            let timeouts =
                [workload.transaction_timeout(), workload.transaction_timeout().min(workload.delivery_timeout)];
            let [transaction, delivery] = timeouts.map(|timeout| timeout.as_millis().to_string());
            own.extend([
                ("transactional.id", id),
                ("transaction.timeout.ms", transaction),
                ("delivery.timeout.ms", delivery),
            ]);
        }
        if !workload.faults.is_empty() {
            // A leader that has died cannot tell of its successor.
            own.push(("topic.metadata.refresh.interval.ms", "100".to_owned()));
            own.push(("metadata.max.age.ms", "900000".to_owned()));
        }
        let link = Link::producing(create(&brokers, &own, &workload.client_settings)?, &topics)?;
        let link = blocking(move || {
            for topic in &topics {
                let found = link.client.client().fetch_metadata(Some(topic), brokers.call_timeout);
                found.map_err(|error| Error::Connection(format!("cannot look up the topic {topic}: {error}")))?;
            }
            Ok(link)
        });
        Ok(Self { link: link.await?.into(), partitions: workload.partitions, is_full: AtomicBool::new(false) })
    }
}

/// librdkafka returns each value with its outcome, and the stamp there names the record.
impl driver::Producer for Producer {
    type Ticket = ();
    type Unanswered = ();

    async fn send(&self, Outgoing { topic, index, key, value, .. }: Outgoing<'_>) -> Result<(), SendError> {
        tokio::task::coop::consume_budget().await;
        poll_fn(|_| match self.link.produce(topic, index as i32, key, value) {
            Err(Code::QueueFull) => {
                self.is_full.store(true, Ordering::Relaxed);
                Poll::Pending
            }
            queued => Poll::Ready(queued.map_err(|code| SendError::NotWritten(self.explain(code)))),
        })
        .await
    }

    fn expect((): &mut (), _: Sent, (): ()) {}

    fn collect(&self, (): &mut (), context: &mut Context<'_>, mut answer: impl FnMut(Sent, Result<Offset, SendError>)) {
        let mut has_made_room = false;
        self.link.outcomes(context.waker(), |message, is_absent| {
            has_made_room = true;
            let Some(head) = message.value.and_then(<[u8]>::first_chunk) else { return };
            let (Stamp { sequence, due_us, .. }, first) = (Stamp::decode(head), message.topic * self.partitions);
            let outcome = match message.error {
                None if message.offset < 0 => Ok(Offset::NONE),
                None => Ok(Offset(message.offset)),
                Some(code) if is_absent => Err(SendError::NotWritten(self.explain(code))),
                Some(code) => Err(SendError::Unknown(self.explain(code))),
            };
            answer(Sent { partition: first + message.index as usize, sequence, due_us }, outcome);
        });
        if has_made_room && self.is_full.swap(false, Ordering::Relaxed) {
            context.waker().wake_by_ref();
        }
    }
}

impl Producer {
    fn explain(&self, code: Code) -> Error {
        Error::Connection(self.link.client.client().fatal_error().map_or_else(|| code.to_string(), |(_, why)| why))
    }
}
