//! Sends ten keyed records and prints where each was stored.
//!
//!     cargo run -p millrace-client --example produce [HOST:PORT]

use millrace_client::{Compression, Producer, ProducerConfig, Record};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let brokers = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into()).parse()?;
    let config = ProducerConfig { compression: Compression::Zstd, ..Default::default() };
    let producer = Producer::connect(&brokers, config).await?;

    // Queue them all before awaiting any, so that they share batches.
    let mut deliveries = Vec::new();
    for number in 0..10 {
        let (key, value) = (format!("user-{}", number % 3), format!("hello {number}"));
        let record = Record::to("greetings").key(&key).value(&value).headers(&[("language", Some(b"en"))]);
        deliveries.push(producer.send(record).await?);
    }
    for delivery in deliveries {
        let stored = delivery.await?;
        println!("partition {}, offset {}", stored.partition, stored.offset);
    }
    Ok(producer.close().await?)
}
