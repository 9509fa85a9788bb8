//! What is done with each input, by the fuzzer and by the seeded tests in `tests/it/fuzz.rs` alike.
//!
//! Each target puts an input's checksums right before it is parsed, or mutation would never get past them.

pub mod batch;
pub mod config;
mod files;
pub mod kafka;
pub mod log;
pub mod native;
pub mod numbers;
pub mod quorum;

pub struct Target {
    /// Valid inputs, the same in every process.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Whether the product accepted the input. Panics if it did anything but accept or refuse it properly.
    pub check: fn(&[u8]) -> bool,
}

/// Into the directory that `SEEDS_DIR` names, if it does.
pub fn write_seeds(target: &Target) {
    let Some(dir) = std::env::var_os("SEEDS_DIR") else { return };
    for (number, seed) in (target.seeds)().into_iter().enumerate() {
        std::fs::write(std::path::Path::new(&dir).join(format!("seed-{number}")), seed).unwrap();
    }
}
