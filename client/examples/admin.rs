//! Creates a topic unless it exists, and prints each partition's leader and end.
//!
//!     cargo run -p millrace-client --example admin [HOST:PORT]

use millrace_client::{Admin, ErrorCode, NewTopic, Position};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let brokers = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into()).parse()?;
    let admin = Admin::connect(&brokers).await?;
    let topic = NewTopic {
        name: "greetings".into(),
        partitions: 3,
        replication_factor: -1,
        settings: Vec::new(),
        ..Default::default()
    };
    match admin.create_topic(topic).await {
        Err(error) if error.code() == Some(ErrorCode::TOPIC_ALREADY_EXISTS) => {}
        created => created?,
    }
    let ends = admin.list_offsets("greetings", Position::End).await?;
    for (partition, end) in admin.describe_topic("greetings").await?.partitions.iter().zip(ends) {
        println!("partition {} is led by broker {} and ends at {end}", partition.index, partition.leader);
    }
    Ok(())
}
