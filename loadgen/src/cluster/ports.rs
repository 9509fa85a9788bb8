//! Blocks of loopback ports.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;

use anyhow::{Result, bail, ensure};

const BLOCK: u16 = 100;
/// A block has room for four listeners a broker.
pub const MAX_BROKERS: usize = 24;
/// Below this, other services have their customary ports.
const LOWEST: u32 = 10_000;

/// A hundred consecutive ports.
#[derive(Debug)]
pub struct Ports {
    first: u16,
    /// Listens on the block's last port. That keeps other launchers away even while a broker is down, and the kernel
    /// releases it however this process ends.
    _claim: Option<TcpListener>,
}

impl Ports {
    pub fn starting_at(first: u16) -> Result<Self> {
        let highest = u16::MAX - BLOCK + 1;
        ensure!((1..=highest).contains(&first), "a cluster needs {BLOCK} ports, so the first must be 1 to {highest}");
        Ok(Self { first, _claim: None })
    }

    /// Claims a free block outside the range that the kernel gives to outgoing connections, any of which could
    /// otherwise take the port of a broker that is restarting.
    pub fn claim() -> Result<Self> {
        let mut blocks = blocks_outside(ephemeral_range());
        if blocks.is_empty() {
            blocks = blocks_outside(0..0);
        }
        fastrand::shuffle(&mut blocks);
        for first in blocks {
            let last = first + (BLOCK - 1);
            if let Ok(claim) = listen(last)
                && (first..last).all(|port| listen(port).is_ok())
            {
                return Ok(Self { first, _claim: Some(claim) });
            }
        }
        bail!("found no {BLOCK} consecutive free ports on 127.0.0.1")
    }

    pub fn client(&self, broker: usize) -> u16 {
        self.first + broker as u16
    }

    pub fn peer(&self, broker: usize) -> u16 {
        self.first + (MAX_BROKERS + broker) as u16
    }

    pub fn metrics(&self, broker: usize) -> u16 {
        self.first + (3 * MAX_BROKERS + broker) as u16
    }

    /// Where a broker listens if a proxy has its peer port.
    pub(super) fn behind_proxy(&self, broker: usize) -> u16 {
        self.first + (2 * MAX_BROKERS + broker) as u16
    }
}

pub(super) fn listen(port: u16) -> std::io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))
}

fn ephemeral_range() -> Range<u32> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut bounds = text.split_whitespace().filter_map(|word| word.parse::<u32>().ok());
    bounds.next().unwrap_or(32_768)..bounds.next().unwrap_or(60_999) + 1
}

fn blocks_outside(taken: Range<u32>) -> Vec<u16> {
    let size = u32::from(BLOCK);
    let firsts = (LOWEST..=u32::from(u16::MAX) - size).step_by(size as usize);
    firsts.filter(|first| first + size <= taken.start || *first >= taken.end).map(|first| first as u16).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn blocks_claimed_at_the_same_time_differ() {
        let threads: Vec<_> = (0..40).map(|_| std::thread::spawn(|| Ports::claim().unwrap())).collect();
        let blocks: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        assert_eq!(blocks.iter().map(|ports| ports.first).collect::<BTreeSet<_>>().len(), 40);
    }

    #[test]
    fn no_block_touches_the_ephemeral_range() {
        let blocks = blocks_outside(32_768..61_000);
        assert!(blocks.contains(&32_600) && blocks.contains(&61_000));
        assert!(blocks.iter().all(|&first| first <= 32_600 || first >= 61_000));
    }

    #[test]
    fn a_block_must_fit_below_the_last_port() {
        assert_eq!(Ports::starting_at(65_436).unwrap().metrics(MAX_BROKERS - 1), 65_531);
        assert!(Ports::starting_at(65_437).is_err() && Ports::starting_at(0).is_err());
    }
}
