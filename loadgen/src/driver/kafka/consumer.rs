//! Reads assigned partitions with librdkafka.

use std::task::Context;
use std::time::Duration;

use anyhow::{Context as _, Result};
use millrace_client::{Isolation, Offset};
use rdkafka::consumer::BaseConsumer;
use rdkafka::types::RDKafkaErrorCode as Code;

use super::raw::Link;
use super::{create, level};
use crate::audit::Source;

const SETTINGS: [(&str, &str); 6] = [
    ("auto.offset.reset", "error"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("fetch.error.backoff.ms", "50"),
    // By default a full queue stops the fetching for a second.
    ("fetch.queue.backoff.ms", "1"),
    ("queued.max.messages.kbytes", "16384"),
];

/// Of one partition.
pub(crate) enum News<'a> {
    Record(Offset, Option<&'a [u8]>),
    /// There is no further record before this offset, which markers may have put beyond the last.
    Reached(Offset),
    /// Why it cannot be read on.
    Unreadable(String),
}

pub(crate) struct Consumer {
    link: Link<BaseConsumer>,
    /// Of each topic.
    partitions: usize,
    /// Fetching starts with the first poll, so that none of a backlog is read early.
    unstarted: Vec<usize>,
}

impl Consumer {
    pub fn connect(source: &Source, share: Vec<usize>) -> Result<Self> {
        let mut own = SETTINGS.map(|(key, value)| (key, value.to_owned())).to_vec();
        own.push(level(source.isolation));
        own.push(("enable.partition.eof", (source.isolation == Isolation::ReadCommitted).to_string()));
        let link = Link::consuming(create(&source.brokers, &own, &source.client_settings)?, &source.topics)?;
        Ok(Self { link, partitions: source.partitions, unstarted: share })
    }

    /// Gives `take` everything that has been fetched, with its partition. Has the task woken when there is more.
    pub fn poll(&mut self, context: &mut Context<'_>, mut take: impl FnMut(usize, News<'_>)) -> Result<()> {
        for partition in self.unstarted.drain(..) {
            let started = self.link.fetch(partition / self.partitions, (partition % self.partitions) as i32);
            started.with_context(|| format!("cannot start to read partition {partition}"))?;
        }
        // Its notes of lost connections would pile up.
        let _ = self.link.client.poll(Duration::ZERO);
        self.link.records(context.waker(), |message| {
            let Ok(index) = usize::try_from(message.index) else { return };
            let partition = message.topic * self.partitions + index;
            match message.error {
                None => take(partition, News::Record(Offset(message.offset), message.value)),
                Some(Code::PartitionEOF) => take(partition, News::Reached(Offset(message.offset))),
                Some(
                    code @ (Code::AutoOffsetReset
                    | Code::OffsetOutOfRange
                    | Code::LogTruncation
                    | Code::BadMessage
                    | Code::BadCompression
                    | Code::InvalidMessage),
                ) => take(
                    partition,
                    News::Unreadable(format!("{code}: {}", String::from_utf8_lossy(message.value.unwrap_or(b"")))),
                ),
                Some(code) => tracing::debug!("librdkafka will try partition {partition} again: {code}"),
            }
        });
        Ok(())
    }
}
