//! A group's offsets that wait for the end of their transactions.
//!
//! Compaction keeps the last record of each key, so of two offsets the later in the log wins, whichever commits first.

use std::collections::BTreeMap;

use millrace_wire::ProducerId;
use millrace_wire::kafka::OffsetValue;

use super::offsets::weigh;

#[derive(Default)]
pub(super) struct Staged {
    /// By topic and partition, in the log's order.
    keys: BTreeMap<(String, i32), Vec<(ProducerId, OffsetValue)>>,
    pub bytes: usize,
}

impl Staged {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn has(&self, topic: &str, index: i32) -> bool {
        !self.is_empty() && self.keys.contains_key(&(topic.to_owned(), index))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, i32, ProducerId, &OffsetValue)> {
        self.keys.iter().flat_map(|((topic, index), all)| all.iter().map(|(by, it)| (topic.as_str(), *index, *by, it)))
    }

    pub fn insert(&mut self, group: &str, key: (String, i32), producer: ProducerId, value: OffsetValue) {
        self.remove(group, &key, |by| by == producer);
        self.bytes += weigh(group, &key.0, &value.metadata);
        self.keys.entry(key).or_default().push((producer, value));
    }

    /// A later record has replaced them all.
    pub fn supersede(&mut self, group: &str, topic: &str, index: i32) {
        if !self.is_empty() {
            self.remove(group, &(topic.to_owned(), index), |_| true);
        }
    }

    /// Returns the offsets that now count.
    pub fn end(&mut self, group: &str, producer: ProducerId, commit: bool) -> Vec<((String, i32), OffsetValue)> {
        let own = self.iter().filter(|&(_, _, by, _)| by == producer);
        let own: Vec<_> = own.map(|(topic, index, _, value)| ((topic.to_owned(), index), value.clone())).collect();
        for (key, _) in &own {
            let mut is_earlier = true;
            self.remove(group, key, |by| {
                is_earlier &= by != producer;
                by == producer || (commit && is_earlier)
            });
        }
        if commit { own } else { Vec::new() }
    }

    fn remove(&mut self, group: &str, key: &(String, i32), mut is_doomed: impl FnMut(ProducerId) -> bool) {
        let Some(all) = self.keys.get_mut(key) else { return };
        for (_, value) in all.extract_if(.., |(by, _)| is_doomed(*by)) {
            self.bytes -= weigh(group, &key.0, &value.metadata);
        }
        if all.is_empty() {
            self.keys.remove(key);
        }
    }
}
