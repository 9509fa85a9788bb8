//! Whole quorums in memory, on a simulated clock. Each scenario runs under several seeds.

mod bad_input;
mod cluster;
mod elections;
mod membership;
mod recovery;
mod sessions;
mod storage;
mod voters;
mod writes;

use std::time::Duration;

use super::Op;

const SESSION_TIMEOUT: Duration = ms(1500);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// `QUORUM_SEEDS=1000` searches further.
fn seeds() -> impl Iterator<Item = u64> {
    let count = std::env::var("QUORUM_SEEDS").map_or(4, |count| count.parse().unwrap());
    (0..count).inspect(|seed| println!("seed {seed}"))
}

fn set(path: &str, value: impl ToString) -> Op {
    Op::Set { path: path.to_owned(), value: value.to_string(), version: None }
}

fn ephemeral(path: &str) -> Op {
    Op::Create { path: path.to_owned(), value: "{}".to_owned(), ephemeral: true }
}
