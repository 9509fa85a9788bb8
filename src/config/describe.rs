//! The value in force for each setting, and where it comes from.

use std::time::Duration;

use millrace_wire::Setting;

use super::Config;
use super::table::{self, Reach, Row};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic,
    /// Set for this broker while the cluster ran.
    Broker,
    /// Set for every broker while the cluster ran.
    Cluster,
    /// Given at start-up.
    File,
    Default,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub name: &'static str,
    /// The value in force, then those that it overrides. Never empty.
    pub layers: Vec<Layer>,
    /// Whether a change needs a restart.
    pub read_only: bool,
    /// Its layers have no values, even where it was given one.
    pub is_secret: bool,
}

impl Config {
    pub fn describe_broker(&self) -> Vec<Described> {
        let replicas = self.default_replication_factor as usize;
        let describe = |row: &Row| Described {
            name: row.name,
            layers: self.layers(row, replicas),
            read_only: row.reach() == Reach::Restart,
            is_secret: row.is_secret(),
        };
        table::rows().filter(|row| row.reach() != Reach::Topic).map(describe).collect()
    }

    /// Only what was set for every broker while the cluster ran.
    pub fn describe_cluster(&self) -> Vec<Described> {
        let mut settings = self.describe_broker();
        settings.retain_mut(|setting| {
            setting.layers.retain(|layer| layer.source == Source::Cluster);
            !setting.layers.is_empty()
        });
        settings
    }

    /// `settings` are the topic's own.
    pub fn describe_topic(&self, settings: &[Setting], replicas: usize) -> Vec<Described> {
        let describe = |row: &Row| {
            let name = row.topic?;
            let own = settings.iter().rfind(|setting| setting.name == name);
            let own = own.filter(|setting| !setting.value.trim().is_empty() || row.default.is_some());
            let own = own.map(|setting| Layer { name, value: Some(setting.value.clone()), source: Source::Topic });
            // One that has no effect has no value in force either.
            if row.reach() == Reach::Topic && own.is_none() && row.default.is_none() {
                return None;
            }
            let layers = own.into_iter().chain(self.layers(row, replicas)).collect();
            Some(Described { name, layers, read_only: false, is_secret: false })
        };
        table::rows().filter_map(describe).collect()
    }

    fn layers(&self, row: &Row, replicas: usize) -> Vec<Layer> {
        let layer =
            |value: Option<_>, source| Layer { name: row.name, value: value.filter(|_| !row.is_secret()), source };
        let given = |(source, texts): &(Source, super::Texts)| Some(layer(Some(texts.get(row.name)?.clone()), *source));
        let mut layers: Vec<_> = self.given.iter().filter_map(given).collect();
        match row.default {
            Some(default) => layers.push(layer(Some(default.to_owned()), Source::Default)),
            None if layers.is_empty() => layers.push(layer(self.derived(row, replicas), Source::Default)),
            None => {}
        }
        layers
    }

    /// The value of a setting that was not given and follows from others.
    fn derived(&self, row: &Row, replicas: usize) -> Option<String> {
        let advertised = self.listeners.iter().map(|listener| format!("{}://{}", listener.name, listener.advertised));
        let millis = |time: Option<Duration>| time.map_or("-1".to_owned(), |time| time.as_millis().to_string());
        let is = |other: Row| row.name == other.name;
        Some(match () {
            () if is(table::ROLL_MS.row) => millis(Some(self.topic_defaults.segment_age)),
            () if is(table::RETENTION_MS.row) => millis(self.topic_defaults.retention),
            () if is(table::MIN_ISR.row) => self.topic_defaults.min_isr(replicas).to_string(),
            () if is(table::REPLICATION_FACTOR.row) => self.default_replication_factor.to_string(),
            () if is(table::OFFSETS_REPLICATION_FACTOR.row) => self.groups.offsets_replication_factor.to_string(),
            () if is(table::ADVERTISED.row) => advertised.collect::<Vec<_>>().join(","),
            () if is(table::MEMORY.row) => self.memory.total_bytes.to_string(),
            () if is(table::REQUEST_MAX_BYTES.row) => self.request_max_bytes.to_string(),
            () if is(table::CLIENT_MEMORY_BYTES.row) => self.client_memory_bytes.to_string(),
            () if is(table::CACHE_BYTES.row) => self.cache_bytes.to_string(),
            () if is(table::CLEANER_BUFFER_BYTES.row) => self.cleaner_buffer_bytes.to_string(),
            () => return None,
        })
    }
}
