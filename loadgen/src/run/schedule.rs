//! When each record is due, and which partition it goes to.

use super::meter::Micros;
use crate::workload::{Keys, Rate, Workload};

const KEYS: u32 = 10_000;

/// One producer's share of a fixed rate. Record k of the run is due at k / rate, and the producers take turns.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    pub rate: u64,
    pub producer: u64,
    pub producers: u64,
}

impl Schedule {
    /// None at `--rate max`.
    pub fn of(workload: &Workload, producer: usize) -> Option<Self> {
        let Rate::PerSecond(rate) = workload.rate else { return None };
        Some(Self { rate: rate.get(), producer: producer as u64, producers: workload.producers as u64 })
    }

    pub fn due(self, index: u64) -> Micros {
        (u128::from(index * self.producers + self.producer) * 1_000_000 / u128::from(self.rate)) as Micros
    }

    /// How many of this producer's records are due before `time`.
    pub fn due_before(self, time: Micros) -> u64 {
        let all = (u128::from(time) * u128::from(self.rate)).div_ceil(1_000_000) as u64;
        all.saturating_sub(self.producer).div_ceil(self.producers)
    }
}

/// Kafka's format has this before a batch's records, and no more than this around a value.
const HEADER_BYTES: usize = 61;
const RECORD_OVERHEAD_BYTES: usize = 36;

/// Spreads records over topics in turn, and within a topic in turn or by key.
pub(super) struct Router {
    keys: Keys,
    topics: usize,
    partitions: usize,
    turn: usize,
    /// How many records a turn lasts, and how many this one has had.
    run: usize,
    taken: usize,
    random: fastrand::Rng,
}

pub(super) struct Route {
    pub topic: usize,
    pub index: usize,
    pub key: Option<[u8; 4]>,
}

impl Router {
    pub fn new(workload: &Workload, producer: usize) -> Self {
        let Workload { keys, topics, partitions, producers, sticky, size, batch_bytes, .. } = *workload;
        let run = if sticky { batch_bytes.saturating_sub(HEADER_BYTES) / (size + RECORD_OVERHEAD_BYTES) } else { 1 };
        let random = fastrand::Rng::with_seed(producer as u64);
        // Producers start far apart, or they would all write to the same few partitions at a time.
        let turn = producer * (topics * partitions / producers).max(1);
        Self { keys, topics, partitions, turn, run: run.max(1), taken: 0, random }
    }

    /// Numbered through all the topics.
    pub fn number(&self, route: &Route) -> usize {
        route.topic * self.partitions + route.index
    }

    pub fn next(&mut self) -> Route {
        let (topic, round) = (self.turn % self.topics, self.turn / self.topics);
        self.taken = (self.taken + 1) % self.run;
        self.turn += usize::from(self.taken == 0);
        let key = match self.keys {
            Keys::None => return Route { topic, index: round % self.partitions, key: None },
            Keys::RoundRobin => round as u32 % KEYS,
            Keys::Random => self.random.u32(..KEYS),
        };
        let key = [1000, 100, 10, 1].map(|place| b'0' + (key / place % 10) as u8);
        Route { topic, index: millrace_client::partition_for_key(&key, self.partitions) as usize, key: Some(key) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_producers_shares_add_up_to_the_rate() {
        for (rate, producers) in [(1, 1), (7, 3), (20_000, 4), (3_000_001, 5)] {
            let shares = (0..producers).map(|producer| Schedule { rate, producer, producers });
            assert_eq!(shares.clone().map(|share| share.due_before(2_000_000)).sum::<u64>(), 2 * rate);
            for (share, time) in shares.flat_map(|share| [900_000, 1_000_000, 1_234_567].map(|time| (share, time))) {
                let count = share.due_before(time);
                assert!(share.due(count - 1) < time && time <= share.due(count));
            }
        }
    }

    #[test]
    fn a_sticky_producer_sends_each_partition_what_fits_in_a_batch() {
        let workload = Workload { sticky: true, partitions: 2, size: 1024, batch_bytes: 4096, ..Workload::default() };
        let mut router = Router::new(&workload, 0);
        assert_eq!([(); 7].map(|()| router.next().index), [0, 0, 0, 1, 1, 1, 0]);
        let wide = Workload { partitions: 100, producers: 4, ..workload };
        assert_eq!([0, 1, 2, 3].map(|producer| Router::new(&wide, producer).next().index), [0, 25, 50, 75]);
    }

    #[test]
    fn every_partition_of_every_topic_gets_its_share() {
        for keys in [Keys::None, Keys::RoundRobin, Keys::Random] {
            let workload = Workload { keys, topics: 2, partitions: 4, ..Workload::default() };
            let (mut router, mut counts) = (Router::new(&workload, 1), [[0; 4]; 2]);
            for route in (0..8000).map(|_| router.next()) {
                assert_eq!(route.key.is_some(), keys != Keys::None);
                counts[route.topic][route.index] += 1;
            }
            assert!(counts.as_flattened().iter().all(|count| (850..1150).contains(count)), "{keys:?}: {counts:?}");
        }
    }
}
