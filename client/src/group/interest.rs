//! The topics that a member subscribes to, and the changes to them that call for a rebalance.

use std::collections::BTreeMap;

use millrace_wire::client::{MetadataRequest, MetadataResponse};
use millrace_wire::common::check_topic_name;
use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::txn::TRANSACTIONS_TOPIC;
use millrace_wire::{Revision, TopicId};
use regex_lite::Regex;

use crate::Error;

const WATCH_MS: u32 = 5000;

#[derive(Clone, Debug)]
pub(crate) enum Topics {
    /// Sorted, and each once.
    Named(Vec<String>),
    Matching(Regex),
}

impl Topics {
    pub fn named(mut names: Vec<String>) -> Result<Self, Error> {
        if names.is_empty() {
            return Err(Error::Invalid("a subscription needs at least one topic".into()));
        }
        names.iter().try_for_each(|name| check_topic_name(name))?;
        names.sort();
        names.dedup();
        Ok(Self::Named(names))
    }

    /// The pattern must match a whole name. It is first read alone, or `a)(b` would pass.
    pub fn matching(pattern: &str) -> Result<Self, Error> {
        let whole = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
        whole.map(Self::Matching).map_err(|fault| Error::Invalid(format!("{pattern:?} is not a pattern: {fault}")))
    }
}

/// The topics as a leader saw them when it shared them out. None is one that was wanted and did not exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Basis {
    revision: Revision,
    pub topics: BTreeMap<String, Option<(TopicId, usize)>>,
}

impl Basis {
    pub fn new(names: impl Iterator<Item = String>, metadata: &MetadataResponse) -> Self {
        let mut topics: BTreeMap<_, _> = names.map(|name| (name, None)).collect();
        for topic in &metadata.topics {
            topics.entry(topic.name.clone()).and_modify(|shape| *shape = Some((topic.id, topic.partitions.len())));
        }
        Self { revision: metadata.revision, topics }
    }
}

#[derive(Default)]
pub(super) struct Interest {
    pattern: Option<Regex>,
    /// None until there is a subscription, and its pattern has been tried on the cluster's topics.
    names: Option<Vec<String>>,
    /// Only while this member leads.
    basis: Option<Basis>,
    /// The latest that has been compared with the above.
    seen: Revision,
    /// Tells an answer to the current `request` from one to an earlier.
    pub version: u64,
}

impl Interest {
    pub fn names(&self) -> Option<&[String]> {
        self.names.as_deref()
    }

    pub fn subscribe(&mut self, topics: Topics) {
        (self.names, self.pattern) = match topics {
            Topics::Named(names) => (Some(names), None),
            Topics::Matching(pattern) => (None, Some(pattern)),
        };
        (self.seen, self.version) = (Revision(0), self.version + 1);
    }

    pub fn lead(&mut self, basis: Option<Basis>) {
        if basis.is_some() {
            (self.seen, self.version) = (Revision(0), self.version + 1);
        }
        self.basis = basis;
    }

    /// The long poll to keep open, if there is anything to watch.
    pub fn request(&self) -> Option<MetadataRequest> {
        let all_topics = self.pattern.is_some();
        let led = self.basis.iter().filter(|_| !all_topics).flat_map(|basis| basis.topics.keys().cloned());
        let (topics, known_revision) = (led.collect(), self.seen);
        let request =
            MetadataRequest { topics, all_topics, known_revision, max_wait_ms: WATCH_MS, ..Default::default() };
        (all_topics || self.basis.is_some()).then_some(request)
    }

    /// Takes the answer to `request`, and tells whether the topics that this member shared out have changed.
    pub fn handle_metadata(&mut self, metadata: &MetadataResponse) -> bool {
        if metadata.revision <= self.seen {
            return false;
        }
        self.seen = metadata.revision;
        if let Some(pattern) = &self.pattern {
            let names = metadata.topics.iter().map(|topic| &topic.name);
            let mut names: Vec<_> = names
                .filter(|it| *it != OFFSETS_TOPIC && *it != TRANSACTIONS_TOPIC && pattern.is_match(it))
                .cloned()
                .collect();
            names.sort();
            self.names = Some(names);
        }
        let is_outdated = |basis: &mut Basis| {
            metadata.revision > basis.revision
                && Basis::new(basis.topics.keys().cloned(), metadata).topics != basis.topics
        };
        self.basis.take_if(is_outdated).is_some()
    }
}
