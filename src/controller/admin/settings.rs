//! Changes to the settings of a topic, of one broker, or of all.

use millrace_wire::admin::{EditOperation, SettingEdit, SettingsChange};
use millrace_wire::{BrokerId, ErrorCode, Refusal};

use crate::config::{self, Alteration, Operation};
use crate::controller::cluster::Cluster;
use crate::controller::creation::check_settings_size;
use crate::controller::nodes::{self, ConfigNode};
use crate::controller::plan::Write;

/// Tells changes to the same settings from others.
pub fn subject(change: &SettingsChange) -> (&str, i32) {
    change.topic.as_deref().map_or(("", change.broker.0), |name| (name, i32::MIN))
}

pub fn alter(cluster: &Cluster, change: &SettingsChange, write: &mut Write) -> Result<(), Refusal> {
    let (path, old) = match (&change.topic, change.broker) {
        (Some(name), _) => (nodes::child(nodes::TOPIC_CONFIGS, name), &cluster.topics.find(name)?.settings[..]),
        (None, BrokerId::NONE) => (nodes::CLUSTER_CONFIG.to_owned(), cluster.settings_of(BrokerId::NONE)),
        (None, id) if cluster.brokers.is_known(id) => {
            (nodes::child(nodes::BROKER_CONFIGS, id), cluster.settings_of(id))
        }
        (None, id) => {
            return Err(ErrorCode::INVALID_REQUEST.because(format!("broker {id} has never been in this cluster")));
        }
    };
    let edits: Vec<_> = change.edits.iter().map(alteration).collect::<Result<_, _>>()?;
    let new = config::alter(if change.replace { &[] } else { old }, &edits)?;
    check_settings_size(&new)?;
    match (&change.topic, change.broker) {
        (Some(_), _) => drop(cluster.config.topic_defaults.with(&new)?),
        (None, BrokerId::NONE) => drop(cluster.base.live(&new, &[])?),
        (None, _) => drop(cluster.base.live(cluster.settings_of(BrokerId::NONE), &new)?),
    }
    if new != old {
        let shown: Vec<_> = new.iter().map(|setting| format!("{}={}", setting.name, setting.value)).collect();
        write.summaries.push(format!("the settings in {path} are now {shown:?}"));
        write.ops.push(nodes::set(path, &ConfigNode::from(&new[..])));
    }
    Ok(())
}

fn alteration(SettingEdit { name, operation, value }: &SettingEdit) -> Result<Alteration, Refusal> {
    let operation = match *operation {
        EditOperation::SET => Operation::Set(value.clone()),
        EditOperation::DELETE => Operation::Delete,
        EditOperation::APPEND => Operation::Append(value.clone()),
        EditOperation::SUBTRACT => Operation::Subtract(value.clone()),
        EditOperation(other) => {
            let message = format!("the operation {other} is none of 0 (set), 1 (delete), 2 (append) and 3 (subtract)");
            return Err(ErrorCode::INVALID_REQUEST.because(message));
        }
    };
    Ok(Alteration { name: name.clone(), operation })
}
