//! A seeded simulator: the production quorum, controller and replicas, on a virtual clock, network and disks.
//!
//! `MILLRACE_SIM_SEEDS=500` runs more seeds, and `MILLRACE_SIM_SEED=7` replays one with the brokers' logs.

mod admin;
mod checks;
mod events;
mod failover;
mod faults;
mod machine;
mod moves;
mod network;
mod operations;
mod operator;
mod producer;
mod shard;
mod shutdown;
mod trace;
mod world;

use std::panic::catch_unwind;
use std::time::Duration;

use events::ms;
use world::{World, new_topic};

const DEFAULT_SEEDS: u64 = 24;
const FAULTS: usize = 40;

#[derive(Debug, PartialEq, Eq)]
struct Outcome {
    acknowledged: u64,
    elections: u64,
    truncations: u64,
    surveys: u64,
    removals: u64,
    took: Duration,
    /// Differs if the runs drew differently at any point.
    last_draw: u64,
}

fn simulate(seed: u64) -> Outcome {
    let (brokers, voters) = [(3, 3), (4, 3), (3, 3), (5, 3), (5, 5), (3, 1)][seed as usize % 6];
    let mut world = World::start(seed, brokers, voters);
    let triple = world.create(new_topic("triple", 3, 3, &[]));
    let pair = world.create(new_topic("pair", 1, 2, &[]));
    let strict = world.create(new_topic("strict", 1, 3, &[("min.insync.replicas", "3")]));
    [triple, pair, strict].into_iter().for_each(|topic| world.produce_to(topic));
    // In every other run of each shape, an operator is at work too.
    if seed / 6 % 2 == 1 {
        world.start_roaming();
    }
    for round in 0..FAULTS {
        if round == FAULTS / 2 {
            // These producers are new to logs that already have records.
            world.heal();
            world.produce_to(triple);
        }
        world.random_operation();
        world.random_fault();
        // Short pauses land a fault in the middle of the recovery from the last.
        let longest = world.schedule.random.choice([10, 10, 200, 600, 2500]).unwrap();
        let pause = ms(world.schedule.random.u64(..longest));
        world.run_for(pause);
    }
    world.audit();
    Outcome {
        acknowledged: world.acknowledged() as u64,
        elections: world.history.elections,
        truncations: world.history.truncations,
        surveys: world.history.surveys,
        removals: world.history.removals,
        took: world.schedule.now - world.schedule.start,
        last_draw: world.schedule.random.u64(..),
    }
}

fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")))
}

#[test]
fn no_acknowledged_record_is_lost_under_random_faults() {
    if let Some(seed) = number_in("MILLRACE_SIM_SEED") {
        let _logs = trace::show();
        return println!("{:?}", simulate(seed));
    }
    let seeds = 0..number_in("MILLRACE_SIM_SEEDS").unwrap_or(0).max(DEFAULT_SEEDS);
    let (mut outcomes, mut failed) = (Vec::new(), Vec::new());
    for seed in seeds {
        match catch_unwind(|| simulate(seed)) {
            Ok(outcome) => outcomes.push(outcome),
            Err(_) => {
                eprintln!("seed {seed} failed: replay it with MILLRACE_SIM_SEED={seed} cargo test random_faults");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");

    let total = |count: fn(&Outcome) -> u64| outcomes.iter().map(count).sum::<u64>();
    let totals = [
        ("acknowledged batches", total(|it| it.acknowledged)),
        ("elections", total(|it| it.elections)),
        ("truncations", total(|it| it.truncations)),
        ("queries for log ends", total(|it| it.surveys)),
        ("removed replicas", total(|it| it.removals)),
    ];
    println!("{totals:?}");
    assert!(totals.iter().all(|(_, count)| *count > 0), "the faults are too mild: {totals:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(simulate(7), simulate(7));
}
