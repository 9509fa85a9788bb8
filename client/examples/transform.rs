//! Copies the topic `greetings` to `shouts` in capitals, each record exactly once, however often it is killed.
//!
//!     cargo run -p millrace-client --example transform [HOST:PORT] [INSTANCE]
//!
//! Several can share the work, each with its own INSTANCE. One that starts again under its old name has its unfinished
//! transaction aborted at once, and gets its partitions back.

use futures_lite::future::poll_once;
use millrace_client::*;

type Failure = Box<dyn std::error::Error + Send + Sync>;

const MOST_RECORDS: usize = 100;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Failure> {
    let brokers = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into()).parse()?;
    transform(&brokers, &std::env::args().nth(2).unwrap_or("shouter-0".into())).await
}

pub async fn transform(brokers: &ClientConfig, instance: &str) -> Result<(), Failure> {
    let config = ProducerConfig { transactional_id: Some(instance.into()), ..Default::default() };
    let producer = Producer::connect(brokers, config).await?;
    let group = GroupConfig {
        instance_id: Some(instance.into()),
        auto_commit: None,
        offset_reset: OffsetReset::Earliest,
        ..GroupConfig::new("shouters")
    };
    let config = ConsumerConfig { isolation: Isolation::ReadCommitted, group: Some(group), ..Default::default() };
    let mut consumer = Consumer::connect(brokers, config).await?;
    consumer.subscribe(["greetings"])?;

    while let Some(event) = consumer.recv_event().await {
        let Event::Record(first) = event? else { continue };
        // Taken before any rebalance can come between, so that the group refuses work on partitions that were lost.
        let member = consumer.group_metadata()?;
        let mut records = vec![first];
        while records.len() < MOST_RECORDS
            && let Some(Event::Record(record)) = poll_once(consumer.recv_event()).await.flatten().transpose()?
        {
            records.push(record);
        }
        match shout(&producer, &member, &records).await {
            Err(TransactionError::Abortable(cause)) => {
                eprintln!("trying again: {cause}");
                until_known(|| producer.abort_transaction()).await?;
                consumer.seek_to_committed().await?;
            }
            result => result?,
        }
    }
    Ok(())
}

/// One transaction, of the new records and the offsets after the old ones.
async fn shout(
    producer: &Producer,
    member: &GroupMetadata,
    records: &[ConsumerRecord],
) -> Result<(), TransactionError> {
    producer.begin_transaction()?;
    let mut offsets = Offsets::new();
    for ConsumerRecord { topic, partition, offset, key, value, .. } in records {
        let value = value.as_ref().map(|value| value.to_ascii_uppercase());
        let record = Record { key: key.as_deref(), value: value.as_deref(), ..Record::to("shouts") };
        // The delivery need not be awaited: if it fails, so does the commit.
        producer.send(record).await.map_err(|error| TransactionError::Abortable(error.cause().clone()))?;
        offsets.insert(TopicPartition::new(topic.clone(), *partition), offset.next().into());
    }
    producer.send_offsets(member, &offsets).await?;
    until_known(|| producer.commit_transaction()).await
}

async fn until_known<F>(end: impl Fn() -> F) -> Result<(), TransactionError>
where
    F: Future<Output = Result<(), TransactionError>>,
{
    loop {
        match end().await {
            Err(TransactionError::Unknown(cause)) => eprintln!("still waiting: {cause}"),
            result => return result,
        }
    }
}
