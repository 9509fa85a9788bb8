//! Topics, metadata and offsets through librdkafka, in the native client's types.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_client::{BrokerId, ClientConfig, Endpoint, Error, ErrorCode, Isolation, NewTopic, Offset, TopicState};
use millrace_wire::PartitionState;
use millrace_wire::client::{BrokerInfo, MetadataResponse};
use rdkafka::TopicPartitionList;
use rdkafka::admin::{self, AdminClient, AdminOptions, TopicReplication, TopicResult};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::metadata::Metadata;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Settings, blocking, create, level};

/// For one try, which may have gone to a frozen broker.
const TRY_LIMIT: Duration = Duration::from_secs(2);
/// A broker may take this long to open a thousand logs.
const CHANGE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Admin {
    changer: AdminClient<DefaultClientContext>,
    asker: Arc<BaseConsumer>,
    call_timeout: Duration,
    /// Kafka's metadata has no partition epoch, so each partition's counts the changes that were seen here.
    seen: RefCell<HashMap<(String, i32), PartitionState>>,
}

impl Admin {
    pub async fn connect(brokers: &ClientConfig, settings: &Settings, isolation: Isolation) -> Result<Self, Error> {
        let admin = Self {
            changer: create(brokers, &[], settings)?,
            asker: Arc::new(create(brokers, &[level(isolation)], settings)?),
            call_timeout: brokers.call_timeout,
            seen: RefCell::default(),
        };
        let reached = admin.ask(brokers.connect_timeout, |asker| asker.fetch_metadata(None, TRY_LIMIT).map(drop)).await;
        let list = brokers.brokers.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        reached.map_err(|error| Error::Connection(format!("cannot reach a Kafka broker at {list}: {error}")))?;
        Ok(admin)
    }

    pub async fn metadata(&self) -> Result<MetadataResponse, Error> {
        let mut view =
            self.ask(self.call_timeout, |asker| asker.fetch_metadata(None, TRY_LIMIT).map(|it| convert(&it))).await?;
        let mut seen = self.seen.borrow_mut();
        for TopicState { name, partitions, .. } in &mut view.topics {
            for state in partitions {
                let known = seen.entry((name.clone(), state.index)).or_default();
                state.partition_epoch = known.partition_epoch;
                state.partition_epoch.0 += i32::from((state.leader, &state.isr) != (known.leader, &known.isr));
                known.clone_from(state);
            }
        }
        Ok(view)
    }

    pub async fn create_topic(&self, topic: NewTopic) -> Result<(), Error> {
        let replicas = TopicReplication::Fixed(topic.replication_factor.into());
        let mut new = admin::NewTopic::new(&topic.name, topic.partitions, replicas);
        new.config = topic.settings.iter().map(|setting| (setting.name.as_str(), setting.value.as_str())).collect();
        conclude(self.changer.create_topics([&new], &patiently()).await)
    }

    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        conclude(self.changer.delete_topics(&[name], &patiently()).await)
    }

    pub async fn ends(&self, topic: &str) -> Result<Vec<Offset>, Error> {
        let topic = topic.to_owned();
        let list = move |asker: &BaseConsumer| -> KafkaResult<Vec<Offset>> {
            let metadata = asker.fetch_metadata(Some(&topic), TRY_LIMIT)?;
            let count = metadata.topics().first().map_or(0, |topic| topic.partitions().len()) as i32;
            let mut asked = TopicPartitionList::new();
            (0..count).try_for_each(|index| asked.add_partition_offset(&topic, index, rdkafka::Offset::End))?;
            let found = asker.offsets_for_times(asked, TRY_LIMIT)?;
            let end = |index| {
                let entry = found.find_partition(&topic, index);
                match entry.map(|entry| entry.error().map(|()| entry.offset())).transpose()? {
                    Some(rdkafka::Offset::Offset(end)) => Ok(Offset(end)),
                    _ => Err(KafkaError::OffsetFetch(rdkafka::types::RDKafkaErrorCode::OffsetNotAvailable)),
                }
            };
            (0..count).map(end).collect()
        };
        self.ask(CHANGE_LIMIT, list).await
    }

    /// Repeats the question until it is answered. Each try is a task of its own, so a signal need not wait for all.
    async fn ask<T: Send + 'static>(
        &self,
        limit: Duration,
        question: impl Fn(&BaseConsumer) -> KafkaResult<T> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + limit;
        loop {
            let (asker, question) = (self.asker.clone(), question.clone());
            match blocking(move || question(&asker).map_err(|error| Error::TimedOut(error.to_string()))).await {
                Err(_) if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(50)).await,
                answer => return answer,
            }
        }
    }
}

/// Sends ApiVersions to this one broker, which librdkafka has no call for, and waits for the start of an answer.
pub(crate) async fn greet(broker: &Endpoint) -> io::Result<()> {
    const API_VERSIONS_0: [u8; 14] = [0, 0, 0, 10, 0, 18, 0, 0, 0, 0, 0, 1, 0, 0];
    let mut stream = TcpStream::connect((broker.host.as_str(), broker.port)).await?;
    stream.write_all(&API_VERSIONS_0).await?;
    stream.read_u32().await.map(drop)
}

fn patiently() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(CHANGE_LIMIT)).operation_timeout(Some(CHANGE_LIMIT))
}

/// A broker's refusal keeps its code, which the two protocols share. librdkafka's own codes are negative.
fn conclude(results: KafkaResult<Vec<TopicResult>>) -> Result<(), Error> {
    match results.map_err(|error| Error::Connection(error.to_string()))?.into_iter().find_map(Result::err) {
        None => Ok(()),
        Some((_, code)) if code as i32 > 0 => Err(ErrorCode(code as i16).because(code.to_string()).into()),
        Some((_, code)) => Err(Error::Connection(code.to_string())),
    }
}

/// Kafka names any broker as the controller, so none is named here.
fn convert(metadata: &Metadata) -> MetadataResponse {
    let ids = |brokers: &[i32]| brokers.iter().copied().map(BrokerId).collect();
    let brokers = metadata.brokers().iter().map(|broker| BrokerInfo {
        id: BrokerId(broker.id()),
        endpoint: Endpoint { host: broker.host().to_owned(), port: broker.port() as u16 },
        ..BrokerInfo::default()
    });
    let topics = metadata.topics().iter().filter(|topic| !topic.partitions().is_empty()).map(|topic| {
        let partitions = topic.partitions().iter().map(|partition| PartitionState {
            index: partition.id(),
            leader: BrokerId(partition.leader()),
            replicas: ids(partition.replicas()),
            isr: ids(partition.isr()),
            ..PartitionState::default()
        });
        TopicState { name: topic.name().to_owned(), partitions: partitions.collect(), ..TopicState::default() }
    });
    let (brokers, topics) = (brokers.collect(), topics.collect());
    MetadataResponse { controller: BrokerId::NONE, brokers, topics, ..MetadataResponse::default() }
}
