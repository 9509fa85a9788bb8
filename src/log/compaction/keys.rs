//! The latest offset of each key, in a fixed amount of memory. Whole keys are compared, so none is taken for another.

use std::hash::{BuildHasher, RandomState};

use millrace_wire::Offset;

/// An entry is an offset, the key's length, and the key.
const OFFSET_BYTES: usize = 8;
const ENTRY_HEADER_BYTES: usize = OFFSET_BYTES + 4;
/// A slot has 32 bits for where its entry is.
const MAX_BYTES: usize = u32::MAX as usize;

pub struct Keys {
    /// Open addressing. A slot is 0, or an odd tag from the hash above the position of an entry.
    slots: Vec<u64>,
    entries: Vec<u8>,
    max_entry_bytes: usize,
    count: usize,
    /// Keyed at random, since clients choose the keys.
    hasher: RandomState,
}

impl Keys {
    /// A quarter of the budget is for slots, unless `most_keys` need less.
    pub fn new(budget_bytes: usize, most_keys: usize) -> Self {
        let budget_bytes = budget_bytes.min(MAX_BYTES);
        let slots = (budget_bytes / 4 / size_of::<u64>()).min(most_keys.saturating_mul(2)).max(2);
        Self {
            slots: vec![0; slots],
            entries: Vec::new(),
            max_entry_bytes: budget_bytes.saturating_sub(slots * size_of::<u64>()),
            count: 0,
            hasher: RandomState::new(),
        }
    }

    pub fn get(&self, key: &[u8]) -> Option<Offset> {
        let offset = self.entries[self.find(key).ok()?..].first_chunk()?;
        Some(Offset(i64::from_ne_bytes(*offset)))
    }

    /// False if there is no room. The first key always fits, so that every pass gets further.
    #[must_use]
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let (slot, tag) = match self.find(key) {
            Ok(position) => {
                self.entries[position..][..OFFSET_BYTES].copy_from_slice(&offset.0.to_ne_bytes());
                return true;
            }
            Err(vacancy) => vacancy,
        };
        let position = self.entries.len();
        let end = position + ENTRY_HEADER_BYTES + key.len();
        if self.count > 0 && (end > self.max_entry_bytes || self.count >= self.slots.len() * 3 / 4) {
            return false;
        }
        if end > self.entries.capacity() {
            self.entries.reserve_exact((2 * end).min(self.max_entry_bytes).max(end) - position);
        }
        self.entries.extend(offset.0.to_ne_bytes());
        self.entries.extend((key.len() as u32).to_ne_bytes());
        self.entries.extend(key);
        self.slots[slot] = tag << 32 | position as u64;
        self.count += 1;
        true
    }

    /// The position of the key's entry, or else a free slot and the tag to put there.
    fn find(&self, key: &[u8]) -> Result<usize, (usize, u64)> {
        let hash = self.hasher.hash_one(key);
        let (tag, mut slot) = (hash >> 32 | 1, hash as u32 as usize % self.slots.len());
        while self.slots[slot] != 0 {
            let position = self.slots[slot] as u32 as usize;
            if self.slots[slot] >> 32 == tag && self.holds(position, key) {
                return Ok(position);
            }
            slot = (slot + 1) % self.slots.len();
        }
        Err((slot, tag))
    }

    fn holds(&self, position: usize, key: &[u8]) -> bool {
        let rest = self.entries[position + OFFSET_BYTES..].strip_prefix(&(key.len() as u32).to_ne_bytes());
        rest.is_some_and(|rest| rest.starts_with(key))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_and_keeps_to_its_budget() {
        let random = &mut fastrand::Rng::with_seed(1);
        for (budget, longest) in [(1024, 2), (1024, 200), (50_000, 3), (50_000, 40)] {
            let (mut keys, mut model, mut refused) = (Keys::new(budget, usize::MAX), BTreeMap::new(), Vec::new());
            for offset in (0..10_000).map(Offset) {
                let key: Vec<_> = (0..random.usize(..=longest)).map(|_| random.u8(..32)).collect();
                if keys.insert(&key, offset) {
                    model.insert(key, offset);
                } else {
                    refused.push(key);
                }
            }
            assert!(model.len() > 2 && model.iter().all(|(key, &offset)| keys.get(key) == Some(offset)));
            assert!(!refused.is_empty() && refused.iter().all(|key| keys.get(key).is_none()));
            assert!(keys.entries.capacity() + keys.slots.capacity() * size_of::<u64>() <= budget);
        }
    }

    #[test]
    fn a_key_with_the_hash_of_another_is_not_taken_for_it() {
        let mut keys = Keys::new(1024, 10);
        assert!(keys.insert(b"first", Offset(1)));
        for other in [&b"other"[..], b"firs", b"first!"] {
            let (slot, tag) = keys.find(other).unwrap_err();
            keys.slots[slot] = tag << 32;
            assert_eq!(keys.get(other), None);
        }
    }

    #[test]
    fn a_key_larger_than_the_budget_fits_alone() {
        let mut keys = Keys::new(16, 10);
        assert!(keys.insert(&[7; 500], Offset(3)) && !keys.insert(b"", Offset(4)));
        assert_eq!(keys.get(&[7; 500]), Some(Offset(3)));
    }
}
