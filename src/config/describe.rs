//! The value in force for each setting, and where it comes from.

use millrace_wire::Setting;

use super::Config;
use super::table::{self, ROWS, Row};

/// Topic settings of Kafka's that tools look for, with the only value that each has here.
const FIXED: [(&str, &str); 5] = [
    ("cleanup.policy", "delete"),
    ("compression.type", "producer"),
    ("message.timestamp.type", "CreateTime"),
    ("retention.bytes", "-1"),
    ("retention.ms", "-1"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic,
    Broker,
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
}

impl Config {
    pub fn describe_broker(&self) -> Vec<Described> {
        let replicas = self.default_replication_factor as usize;
        ROWS.iter().map(|row| Described { name: row.name, layers: self.layers(row, replicas) }).collect()
    }

    /// `settings` are the topic's own.
    pub fn describe_topic(&self, settings: &[Setting], replicas: usize) -> Vec<Described> {
        let describe = |row: &Row| {
            let name = row.topic?;
            let own = settings.iter().rfind(|setting| setting.name == name);
            let own = own.map(|setting| Layer { name, value: Some(setting.value.clone()), source: Source::Topic });
            Some(Described { name, layers: own.into_iter().chain(self.layers(row, replicas)).collect() })
        };
        let fixed = FIXED.map(|(name, value)| Described {
            name,
            layers: vec![Layer { name, value: Some(value.to_owned()), source: Source::Default }],
        });
        ROWS.iter().filter_map(describe).chain(fixed).collect()
    }

    fn layers(&self, row: &Row, replicas: usize) -> Vec<Layer> {
        let layer = |value, source| Layer { name: row.name, value, source };
        let given = self.given.get(row.name).map(|text| layer(Some(text.clone()), Source::Broker));
        let default = row.default.map(str::to_owned);
        let default = match given {
            Some(_) => default.map(Some),
            None => Some(default.or_else(|| self.derived(row, replicas))),
        };
        given.into_iter().chain(default.map(|value| layer(value, Source::Default))).collect()
    }

    /// The value of a setting that was not given and follows from others.
    fn derived(&self, row: &Row, replicas: usize) -> Option<String> {
        let advertised = self.listeners.iter().map(|listener| format!("{}://{}", listener.name, listener.advertised));
        Some(match row.name {
            name if name == table::ROLL_MS.row.name => self.topic_defaults.segment_age.as_millis().to_string(),
            name if name == table::MIN_ISR.row.name => self.topic_defaults.min_isr(replicas).to_string(),
            name if name == table::REPLICATION_FACTOR.row.name => self.default_replication_factor.to_string(),
            name if name == table::ADVERTISED.row.name => advertised.collect::<Vec<_>>().join(","),
            _ => return None,
        })
    }
}
