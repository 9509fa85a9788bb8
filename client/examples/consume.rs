//! Prints what the `produce` example has sent, and waits for more until Ctrl-C.
//!
//!     cargo run -p millrace-client --example consume [HOST:PORT]

use millrace_client::{Consumer, ConsumerConfig, Position};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let brokers = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into()).parse()?;
    let mut consumer = Consumer::connect(&brokers, ConsumerConfig::default()).await?;
    consumer.assign_topic("greetings", Position::Start).await?;
    while let Some(record) = consumer.recv().await {
        let record = record?;
        println!("{}@{}: {:?} = {:?}", record.partition, record.offset, record.key, record.value);
    }
    Ok(())
}
