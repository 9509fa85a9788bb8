//! The real client's producer, writing in the background while a test breaks things.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use millrace_client::{ClientConfig, Delivery, Offset, Producer, ProducerConfig, Record};

use super::topic::value;
use super::{Cluster, PATIENCE, Topic, wait_for};

const ROUNDS_IN_FLIGHT: usize = 20;

/// Writes in rounds that reach every partition. Each record must be acknowledged, at the very next offset.
pub struct Traffic {
    rounds: Arc<Rounds>,
    thread: JoinHandle<Vec<Vec<Bytes>>>,
}

/// The producer stops when it holds the last reference.
#[derive(Default)]
struct Rounds {
    begun: AtomicU64,
    acknowledged: AtomicU64,
}

impl Traffic {
    pub fn start(cluster: &Cluster, topic: &Topic) -> Self {
        let rounds = Arc::<Rounds>::default();
        let client =
            ClientConfig { security: cluster.security.clone(), ..ClientConfig::new(cluster.endpoints.clone()) };
        let work = write(client, topic.name.clone(), topic.acknowledged.clone(), rounds.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { rounds, thread: thread::spawn(move || runtime.block_on(work)) }
    }

    /// Waits until every partition has acknowledged records that were sent after this call began.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let wanted = self.rounds.begun.load(SeqCst) + 10;
        let look = || {
            assert!(!self.thread.is_finished(), "the producer has failed");
            Ok(self.rounds.acknowledged.load(SeqCst))
        };
        wait_for(&format!("round {wanted} of the producer"), look, |&rounds| rounds >= wanted);
    }

    /// Waits for what is in flight, and tells `topic` all that was written.
    pub fn finish(self, topic: &mut Topic) {
        drop(self.rounds);
        topic.acknowledged = self.thread.join().unwrap();
    }
}

async fn write(client: ClientConfig, topic: String, mut logs: Vec<Vec<Bytes>>, rounds: Arc<Rounds>) -> Vec<Vec<Bytes>> {
    let config = ProducerConfig { delivery_timeout: PATIENCE, ..ProducerConfig::default() };
    let producer = Producer::connect(&client, config).await.unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut in_flight: VecDeque<Vec<(Delivery, usize)>> = VecDeque::new();
    loop {
        let is_wanted = Arc::strong_count(&rounds) > 1;
        if is_wanted {
            rounds.begun.fetch_add(1, SeqCst);
            let mut round = Vec::new();
            for (index, log) in logs.iter_mut().enumerate() {
                // Mostly small enough for the journal, and now and then large enough to bypass it.
                let bytes = if random.u8(..50) == 0 { 70_000 } else { random.usize(..2000) };
                let value = value(index, log.len(), bytes);
                let delivery = producer.send(Record::to(&topic).partition(index as i32).value(&value)).await;
                round.push((delivery.unwrap(), log.len()));
                log.push(value);
            }
            in_flight.push_back(round);
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        if !is_wanted || in_flight.len() > ROUNDS_IN_FLIGHT {
            let Some(oldest) = in_flight.pop_front() else { return logs };
            for (delivery, offset) in oldest {
                assert_eq!(delivery.await.unwrap().offset, Offset(offset as i64));
            }
            rounds.acknowledged.fetch_add(1, SeqCst);
        }
    }
}
