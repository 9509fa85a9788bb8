//! Chooses the partition of a record that names none.

use std::fmt;
use std::sync::Arc;

use super::Record;

type Choice = dyn Fn(&Record<'_>, usize) -> i32 + Send + Sync;

#[derive(Clone, Default)]
pub enum Partitioner {
    /// By key, or else to each partition in turn for a whole batch, passing over any that are offline or backed up.
    #[default]
    ByBatch,
    /// By key, or else to each partition in turn for one record, passing over any that are offline.
    ByRecord,
    /// By a function of the record and the number of partitions. It must not use the producer.
    Custom(Arc<Choice>),
}

impl Partitioner {
    pub fn custom(choose: impl Fn(&Record<'_>, usize) -> i32 + Send + Sync + 'static) -> Self {
        Self::Custom(Arc::new(choose))
    }
}

impl fmt::Debug for Partitioner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ByBatch => "ByBatch",
            Self::ByRecord => "ByRecord",
            Self::Custom(_) => "Custom",
        })
    }
}

/// The partition that Kafka's Java client gives this key.
pub fn partition_for_key(key: &[u8], partitions: usize) -> i32 {
    ((murmur2(key) & 0x7fff_ffff) as usize % partitions.max(1)) as i32
}

fn murmur2(bytes: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(SEED ^ bytes.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MULTIPLIER);
        hash.wrapping_mul(MULTIPLIER) ^ (word ^ (word >> 24)).wrapping_mul(MULTIPLIER)
    });
    if !tail.is_empty() {
        let word = tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
        hash = (hash ^ word).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MULTIPLIER);
    hash ^ (hash >> 15)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_hash_as_in_kafkas_java_client() {
        let known = [
            ("21", -973932308),
            ("foobar", -790332482),
            ("a-little-bit-long-string", -985981536),
            ("a-little-bit-longer-string", -1486304829),
            ("abc", 479470107),
        ];
        for (key, hash) in known {
            assert_eq!(murmur2(key.as_bytes()) as i32, hash, "{key}");
            assert_eq!(partition_for_key(key.as_bytes(), 7), (hash & i32::MAX) % 7);
        }
    }
}
