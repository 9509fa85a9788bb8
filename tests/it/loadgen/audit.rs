//! The audit, on logs that a real broker holds.

use std::sync::Arc;

use millrace_client::{Admin, ClientConfig, Offset, Position, Producer, ProducerConfig, Record};
use millrace_loadgen::audit::{self, Ledger, Reader, Source};
use millrace_loadgen::payload::{Payloads, Stamp};
use millrace_loadgen::report::Findings;
use millrace_loadgen::workload::Workload;

use super::*;

/// Writes the records with these sequence numbers, and audits them against a producer that had 0 to 4 acknowledged.
async fn audit_log(cluster: &Cluster, topic: &str, log: &[u64]) -> Findings {
    cluster.create(topic, 1, 1, &[]);
    let brokers = ClientConfig::new(cluster.endpoints.clone());
    let payloads = Arc::new(Payloads::new(&Workload::default()).unwrap());
    let producer = Producer::connect(&brokers, ProducerConfig::default()).await.unwrap();
    let mut value = Vec::new();
    for &sequence in log {
        payloads.write(0, Stamp { producer: 0, sequence, due_us: 0 }, &mut value);
        producer.send(Record::to(topic).value(&value)).await.unwrap();
    }
    producer.close().await.unwrap();

    let mut ledgers = [Ledger::new(1)];
    (0..5).for_each(|sequence| ledgers[0].acknowledged(0, sequence, Offset(sequence as i64)));
    let ends = Admin::connect(&brokers).await.unwrap().list_offsets(topic, Position::End).await.unwrap();
    let workload = Workload { partitions: 1, ..Workload::default() };
    let source = Source::new(brokers, &workload, vec![topic.to_owned()], payloads);
    let readings = Reader::connect(source, 0, 1).await.unwrap().finish(&ends, &ledgers, |_| ()).await.unwrap();
    audit::conclude(readings, &ledgers, true)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_audit_fails_on_a_log_that_lacks_repeats_or_swaps_a_record() {
    let cluster = Cluster::start(1, &[]);
    assert!(audit_log(&cluster, "whole", &[0, 1, 2, 3, 4]).await.is_clean());
    for (topic, log, expected) in [
        ("lacks", &[0, 1, 3, 4][..], [1, 0, 0]),
        ("lacks-the-last", &[0, 1, 2, 3], [1, 0, 0]),
        ("repeats", &[0, 1, 2, 2, 3, 4], [0, 1, 0]),
        ("swaps", &[0, 2, 1, 3, 4], [0, 0, 1]),
    ] {
        let found = audit_log(&cluster, topic, log).await;
        assert_eq!([found.lost, found.duplicated, found.reordered], expected, "{topic}");
        assert!(!found.is_clean());
    }
}
