//! Settings that are changed while the cluster runs.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::{ErrorCode, Refusal, Setting};

use super::table::{self, Reach};
use super::value::list;
use super::values::{Entry, Scope, Values, shorten};
use super::{Config, ConfigError, Source, TopicSettings};

impl Config {
    /// These settings, which must be those of start-up, with the cluster's on top and this broker's on top of them.
    pub fn live(&self, cluster: &[Setting], broker: &[Setting]) -> Result<Self, Refusal> {
        let mut config = self.clone();
        config.overlay(Source::Cluster, cluster)?;
        config.overlay(Source::Broker, broker)?;
        Ok(config)
    }

    fn overlay(&mut self, source: Source, settings: &[Setting]) -> Result<(), ConfigError> {
        let values = Values::new(Scope::Broker, settings.iter().map(Entry::from).collect())?;
        if let Some(warning) = values.warnings().first() {
            return Err(ConfigError(warning.clone()));
        }
        let restart = "while the broker runs: change it in server.properties, and restart";
        if let Some((_, name)) = values.of_listeners().next() {
            return Err(ConfigError(format!("{:?} cannot be changed {restart}", shorten(name))));
        }
        for row in values.rows() {
            let fix = match row.reach() {
                Reach::Restart => restart,
                Reach::Cluster if source == Source::Broker => "for one broker: set it for the whole cluster",
                _ => continue,
            };
            return Err(ConfigError(format!("{} cannot be changed {fix}", row.name)));
        }
        values.set(&table::NUM_PARTITIONS, &mut self.num_partitions)?;
        values.set(&table::REPLICATION_FACTOR, &mut self.default_replication_factor)?;
        values.set(&table::AUTO_CREATE_TOPICS, &mut self.auto_create_topics)?;
        values.set(&table::DELETE_TOPIC_ENABLE, &mut self.delete_topic_enable)?;
        values.set(&table::AUTO_LEADER_REBALANCE, &mut self.auto_leader_rebalance)?;
        values.set(&table::LEADER_IMBALANCE_CHECK, &mut self.leader_imbalance_check_interval)?;
        values.set(&table::CONTROLLED_SHUTDOWN, &mut self.controlled_shutdown)?;
        values.set(&table::LEADER_THROTTLE, &mut self.leader_throttled_rate)?;
        values.set(&table::FOLLOWER_THROTTLE, &mut self.follower_throttled_rate)?;
        values.set(&table::RETENTION_CHECK, &mut self.retention_check_interval)?;
        values.set(&table::CLEANER_ENABLE, &mut self.cleaner_enable)?;
        values.set(&table::CLEANER_BACKOFF, &mut self.cleaner_backoff)?;
        values.set(&table::CLEANER_BUFFER_BYTES, &mut self.cleaner_buffer_bytes)?;
        values.set(&table::CLEANER_RATE, &mut self.cleaner_bytes_per_second)?;
        values.set(&table::SCRUB_RATE, &mut self.scrub_bytes_per_second)?;
        self.topic_defaults = TopicSettings::resolve(&values, Some(&self.topic_defaults))?;
        self.given.insert(0, (source, values.texts()));
        Ok(())
    }
}

/// One change to a list of settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alteration {
    pub name: String,
    pub operation: Operation,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    Set(String),
    /// Goes back to the value that the setting overrode.
    Delete,
    /// Adds items to a list, unless they are in it.
    Append(String),
    Subtract(String),
}

/// The settings after the changes, in order of name. `TopicSettings::with` or `Config::live` has yet to accept them.
pub fn alter(settings: &[Setting], changes: &[Alteration]) -> Result<Vec<Setting>, Refusal> {
    let (mut altered, mut seen) = (BTreeMap::new(), BTreeSet::new());
    altered.extend(settings.iter().map(|setting| (&setting.name, setting.value.clone())));
    for Alteration { name, operation } in changes {
        if !seen.insert(name) {
            return Err(ErrorCode::INVALID_REQUEST.because(format!("{:?} is changed twice", shorten(name))));
        }
        let old = altered.remove(name);
        let value = match operation {
            Operation::Delete => continue,
            Operation::Set(value) => value.clone(),
            Operation::Append(given) | Operation::Subtract(given) => {
                let Some(row) =
                    table::rows().find(|row| row.is_list() && (row.name == name || row.topic == Some(name)))
                else {
                    let message = format!("{:?} is not a list, so it can only be set or deleted", shorten(name));
                    return Err(ErrorCode::INVALID_CONFIG.because(message));
                };
                let mut items = list(old.as_deref().or(row.default).unwrap_or_default());
                let mut left_out = BTreeSet::new();
                match operation {
                    Operation::Append(_) => items.extend(list(given)),
                    _ => left_out.extend(list(given)),
                }
                items.retain(|&item| left_out.insert(item));
                items.join(",")
            }
        };
        altered.insert(name, value);
    }
    Ok(altered.into_iter().map(|(name, value)| Setting { name: name.clone(), value }).collect())
}
