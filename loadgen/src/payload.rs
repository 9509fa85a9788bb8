//! Record values: a stamp that identifies the record, then bytes that anyone can work out from the stamp.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, ensure};

use crate::workload::Workload;

pub const STAMP_BYTES: usize = 16;
/// Small enough to stay in a core's cache.
const POOL_BYTES: usize = 512 << 10;
const MAX_POOL_BYTES: usize = 256 << 20;
const LOW_48: u64 = (1 << 48) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub producer: u16,
    /// Counts from 0 for each pair of a producer and a partition.
    pub sequence: u64,
    /// When the record was due to be sent, in microseconds from the start of the load.
    pub due_us: u64,
}

impl Stamp {
    /// Checks nothing.
    pub(crate) fn decode(head: &[u8; STAMP_BYTES]) -> Self {
        let bits = u128::from_le_bytes(*head);
        let (first, second) = (bits as u64, (bits >> 64) as u64);
        Self { producer: (first >> 48) as u16, sequence: first & LOW_48, due_us: second & LOW_48 }
    }
}

/// A pool of bodies made beforehand, so that making or checking a value is one copy or one comparison.
pub struct Payloads {
    pool: Vec<u8>,
    body_bytes: usize,
    bodies: u64,
}

impl Payloads {
    pub fn new(workload: &Workload) -> Result<Self> {
        let body_bytes = workload.size - STAMP_BYTES;
        let within = |bytes: usize| bytes / body_bytes.max(1) + 1;
        let bodies = workload.payload_pool.unwrap_or(within(POOL_BYTES.max(workload.batch_bytes)));
        let bodies = bodies.min(within(MAX_POOL_BYTES));
        let mut pool = vec![0; bodies * body_bytes];
        if let Some(path) = &workload.payload_file {
            let mut sample = Vec::new();
            let read = File::open(path).and_then(|file| file.take(pool.len() as u64 + 1).read_to_end(&mut sample));
            let length = read.with_context(|| format!("cannot read the payload file {}", path.display()))?;
            ensure!(length > 0, "the payload file {} is empty", path.display());
            pool.chunks_mut(length).for_each(|chunk| chunk.copy_from_slice(&sample[..chunk.len()]));
        } else {
            let (mut random, random_bytes) = (fastrand::Rng::new(), body_bytes as f64 * workload.random_ratio);
            pool.chunks_mut(body_bytes.max(1)).for_each(|body| random.fill(&mut body[..random_bytes as usize]));
        }
        Ok(Self { pool, body_bytes, bodies: bodies as u64 })
    }

    /// Replaces the contents of `value`. `partition` numbers the partitions of all topics together.
    pub fn write(&self, partition: usize, stamp: Stamp, value: &mut Vec<u8>) {
        value.clear();
        value.extend_from_slice(&encode(partition, stamp));
        value.extend_from_slice(self.body(partition, stamp));
    }

    /// None unless `write` makes exactly this value for this partition.
    pub fn read(&self, partition: usize, value: &[u8]) -> Option<Stamp> {
        let (head, body) = value.split_first_chunk::<STAMP_BYTES>()?;
        let stamp = Stamp::decode(head);
        (*head == encode(partition, stamp) && body == self.body(partition, stamp)).then_some(stamp)
    }

    /// Consecutive records take consecutive bodies, so a batch no larger than the pool repeats nothing.
    fn body(&self, partition: usize, stamp: Stamp) -> &[u8] {
        let start = mix(partition as u64, stamp.producer.into()) >> 32;
        &self.pool[((start + stamp.sequence) % self.bodies) as usize * self.body_bytes..][..self.body_bytes]
    }
}

/// 48 bits of sequence, 16 of producer, 48 of time, and 16 that check those and the partition.
fn encode(partition: usize, Stamp { producer, sequence, due_us }: Stamp) -> [u8; STAMP_BYTES] {
    let first = u64::from(producer) << 48 | sequence;
    let check = mix(mix(first, due_us), partition as u64) & !LOW_48;
    (u128::from(check | due_us) << 64 | u128::from(first)).to_le_bytes()
}

/// A cheap hash of two numbers.
pub(crate) fn mix(first: u64, second: u64) -> u64 {
    let product = u128::from(first ^ 0x9e37_79b9_7f4a_7c15) * u128::from(second ^ 0xd1b5_4a32_d192_ed03);
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0x2545_f491_4f6c_dd1d)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const STAMP: Stamp = Stamp { producer: 3, sequence: 77, due_us: 123_456 };

    fn value_of(payloads: &Payloads, stamp: Stamp) -> Vec<u8> {
        let mut value = Vec::new();
        payloads.write(5, stamp, &mut value);
        value
    }

    #[test]
    fn a_changed_byte_a_changed_length_or_another_partition_is_noticed() {
        for size in [STAMP_BYTES, 100] {
            let payloads = Payloads::new(&Workload { size, ..Workload::default() }).unwrap();
            let value = value_of(&payloads, STAMP);
            assert_eq!((value.len(), payloads.read(5, &value)), (size, Some(STAMP)));
            assert_eq!((payloads.read(6, &value), payloads.read(5, &value[..size - 1])), (None, None));
            for at in 0..size {
                let mut damaged = value.clone();
                damaged[at] ^= 4;
                assert_eq!(payloads.read(5, &damaged), None, "byte {at}");
            }
        }
    }

    #[test]
    fn a_full_batch_repeats_no_body() {
        let payloads = Payloads::new(&Workload { batch_bytes: 1 << 20, ..Workload::default() }).unwrap();
        let body = |sequence| value_of(&payloads, Stamp { sequence, ..STAMP }).split_off(STAMP_BYTES);
        assert_eq!((500..1524).map(body).collect::<HashSet<_>>().len(), 1024);
    }

    #[test]
    fn the_ratio_or_a_file_decides_the_bytes() {
        let half = Payloads::new(&Workload { size: 216, random_ratio: 0.5, ..Workload::default() }).unwrap();
        let value = value_of(&half, STAMP);
        assert!(value[116..] == [0; 100] && value[100..116] != [0; 16]);

        let file = tempfile::NamedTempFile::new().unwrap();
        let workload = Workload { size: 22, payload_file: Some(file.path().into()), ..Workload::default() };
        assert!(Payloads::new(&workload).is_err_and(|error| error.to_string().contains("is empty")));
        std::fs::write(file.path(), "abc").unwrap();
        assert_eq!(&value_of(&Payloads::new(&workload).unwrap(), STAMP)[STAMP_BYTES..], b"abcabc");
    }
}
