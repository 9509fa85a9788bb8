//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.

use std::rc::Rc;

use millrace_wire::admin::{AdminRequest, EditOperation, SettingEdit, SettingsChange};
use millrace_wire::kafka::*;
use millrace_wire::settings::DescribeSettingsRequest;
use millrace_wire::{BrokerId, ErrorCode, Refusal};
use rustc_hash::FxHashSet;

use super::changes::{self, Outcome, code_and_message, distinct};
use crate::broker::caller::Caller;
use crate::config::{Described, Layer, Source};

pub fn describe(caller: &Caller, mut request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    // Or a small request could ask for one long answer many times.
    let mut seen = FxHashSet::default();
    request.resources.retain(|resource| seen.insert((resource.resource_type, resource.name.clone())));

    let settings = |resource_type, name: &str| caller.settings(&owner(resource_type, name)?);
    let describe = |ConfigResource { resource_type, name, keys }| match settings(resource_type, &name) {
        Ok(mut settings) => {
            if let Some(keys) = keys.filter(|keys: &Vec<String>| !keys.is_empty()) {
                settings.retain(|setting| keys.iter().any(|key| key == setting.name));
            }
            let configs = settings.into_iter().map(|setting| config(setting, request.include_synonyms)).collect();
            DescribedResource { resource_type, name, configs, ..Default::default() }
        }
        Err(Refusal { code, message }) => {
            DescribedResource { code, message: Some(message), resource_type, name, configs: Vec::new() }
        }
    };
    DescribeConfigsResponse { throttle_time_ms: 0, resources: request.resources.into_iter().map(describe).collect() }
}

/// AlterConfigs, which drops the settings that it does not name.
pub async fn replace(caller: &Rc<Caller>, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let edit = |CreatableConfig { name, value }| EditedConfig {
        name,
        operation: if value.is_some() { SET_CONFIG } else { DELETE_CONFIG },
        value,
    };
    let resource = |ReplacedResource { resource_type, name, configs }| EditedResource {
        resource_type,
        name,
        configs: configs.into_iter().map(edit).collect(),
    };
    let (resources, validate_only) = (request.resources.into_iter().map(resource).collect(), request.validate_only);
    alter(caller, IncrementalAlterConfigsRequest { resources, validate_only }, true).await
}

pub async fn alter(
    caller: &Rc<Caller>,
    request: IncrementalAlterConfigsRequest,
    replace: bool,
) -> AlterConfigsResponse {
    let IncrementalAlterConfigsRequest { resources, validate_only } = request;
    let key = |resource: &EditedResource| (resource.resource_type, resource.name.clone());
    let item =
        |(resource, outcome): (EditedResource, Outcome)| (key(&resource), outcome.and(change(resource, replace)));
    let (keys, items): (Vec<_>, Vec<_>) = distinct(resources, key).into_iter().map(item).unzip();
    let request = |alter_settings| AdminRequest { alter_settings, validate_only, ..Default::default() };
    let outcomes = changes::make(caller, items, 0, request).await.into_iter().map(code_and_message);
    let altered = |((resource_type, name), (code, message))| AlteredResource { code, message, resource_type, name };
    AlterConfigsResponse { throttle_time_ms: 0, resources: keys.into_iter().zip(outcomes).map(altered).collect() }
}

fn change(resource: EditedResource, replace: bool) -> Result<SettingsChange, Refusal> {
    let DescribeSettingsRequest { topic, broker } = owner(resource.resource_type, &resource.name)?;
    let edit = |EditedConfig { name, operation, value }| match value {
        None if operation != DELETE_CONFIG => {
            Err(ErrorCode::INVALID_REQUEST.because(format!("the setting {name:?} has a null value")))
        }
        value => Ok(SettingEdit { name, operation: EditOperation(operation as u8), value: value.unwrap_or_default() }),
    };
    let edits = resource.configs.into_iter().map(edit).collect::<Result<_, _>>()?;
    Ok(SettingsChange { topic, broker, replace, edits })
}

/// Whose settings a resource stands for. A broker without a name is the default of all.
fn owner(resource_type: i8, name: &str) -> Result<DescribeSettingsRequest, Refusal> {
    let (topic, broker) = match (resource_type, name.parse()) {
        (TOPIC_RESOURCE, _) => (Some(name.to_owned()), BrokerId::NONE),
        (BROKER_RESOURCE, _) if name.is_empty() => (None, BrokerId::NONE),
        (BROKER_RESOURCE, Ok(id @ 0..)) => (None, BrokerId(id)),
        (BROKER_RESOURCE, _) => return Err(ErrorCode::INVALID_REQUEST.because("a broker is named by its id")),
        _ => return Err(ErrorCode::INVALID_REQUEST.because("only topics and brokers have settings")),
    };
    Ok(DescribeSettingsRequest { topic, broker })
}

pub fn config(Described { name, layers, read_only, is_secret }: Described, with_synonyms: bool) -> DescribedConfig {
    let synonym = |Layer { name, value, source }| {
        let source = match source {
            Source::Topic => FROM_TOPIC,
            Source::Broker => FROM_BROKER,
            Source::Cluster => FROM_CLUSTER,
            Source::File => FROM_BROKER_FILE,
            Source::Default => FROM_DEFAULT,
        };
        ConfigSynonym { name: name.to_owned(), value, source }
    };
    let mut synonyms: Vec<_> = layers.into_iter().map(synonym).collect();
    let ConfigSynonym { value, source, .. } = synonyms[0].clone();
    synonyms.retain(|synonym| with_synonyms && synonym.value.is_some());
    let is_default = source == FROM_DEFAULT;
    let is_sensitive = is_secret;
    DescribedConfig {
        name: name.to_owned(),
        value,
        read_only,
        is_default,
        is_sensitive,
        source,
        synonyms,
        ..Default::default()
    }
}
