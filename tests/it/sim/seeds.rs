//! Random runs, each of which follows from its seed alone.

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use super::chaos::Chaos;
use super::trace;
use super::world::{World, new_topic};

const DEFAULT_SEEDS: u64 = 18;
const FAULTS: usize = 50;
/// Brokers, and how many of them vote.
const SHAPES: [(usize, usize); 6] = [(3, 3), (4, 3), (3, 3), (5, 3), (5, 5), (3, 1)];

#[derive(Debug, PartialEq, Eq)]
struct Outcome {
    counts: Vec<(&'static str, u64)>,
    /// Of the time of every event, and of every control message and committed batch.
    digest: u32,
}

fn simulate(seed: u64) -> Outcome {
    let (brokers, voters) = SHAPES[seed as usize % SHAPES.len()];
    let mut world = World::start(seed, brokers, voters);
    let triple = world.create(new_topic("triple", 3, 3, &[]));
    let pair = world.create(new_topic("pair", 1, 2, &[]));
    let strict = world.create(new_topic("strict", 1, 3, &[("min.insync.replicas", "3")]));
    [triple, pair, strict].into_iter().for_each(|topic| world.produce_to(topic));
    // In every other run of each shape, an operator is at work too.
    if seed as usize / SHAPES.len() % 2 == 1 {
        world.start_roaming();
    }
    world.start_groups("triple");
    world.start_consumers();
    world.start_transactions();
    world.start_scribe();

    let chaos = Chaos::new(&mut world);
    for round in 0..FAULTS {
        if round == FAULTS / 2 {
            // From here on some logs have two producers.
            world.heal();
            world.produce_to(triple);
        }
        world.random_operation();
        chaos.strike(&mut world);
    }
    world.audit();
    let mut digest = world.schedule.digest.clone();
    world.history.logs.committed_batches().for_each(|batch| digest.update(batch));
    Outcome { counts: world.counts(), digest: digest.finalize() }
}

fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")))
}

#[test]
fn every_promise_holds_under_random_faults() {
    if let Some(seed) = number_in("MILLRACE_SIM_SEED") {
        let _logs = trace::show();
        return println!("{:?}", simulate(seed));
    }
    let (first, began) = (number_in("MILLRACE_SIM_FROM").unwrap_or(0), Instant::now());
    let time = number_in("MILLRACE_SIM_SECONDS").map(Duration::from_secs);
    let count = number_in("MILLRACE_SIM_SEEDS").unwrap_or(if time.is_some() { u64::MAX } else { DEFAULT_SEEDS });
    let mut totals = BTreeMap::from([("seeds", 0)]);
    for seed in (first..first.saturating_add(count)).take_while(|_| time.is_none_or(|time| began.elapsed() < time)) {
        let Ok(Outcome { counts, .. }) = catch_unwind(|| simulate(seed)) else {
            panic!("seed {seed} failed. To replay it: MILLRACE_SIM_SEED={seed} cargo test --test it every_promise");
        };
        counts.into_iter().chain([("seeds", 1)]).for_each(|(name, count)| *totals.entry(name).or_default() += count);
    }
    totals.iter().for_each(|(name, total)| println!("{total:>12} {name}"));
    totals.retain(|_, total| *total == 0);
    assert!(totals.is_empty(), "the runs were too few or too mild to prove anything: {totals:?}");
}

#[test]
fn a_seed_replays_exactly_with_its_logs_or_without() {
    let first = simulate(7);
    // Another thread has other keys for its hash maps, and another stream of ambient random numbers.
    let replay = std::thread::spawn(|| {
        let _logs = trace::show();
        simulate(7)
    });
    assert_eq!(first, replay.join().unwrap());
}
