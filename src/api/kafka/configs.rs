//! DescribeConfigs.

use millrace_wire::common::check_topic_name;
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, Refusal};
use rustc_hash::FxHashSet;

use crate::broker::shard::Shard;
use crate::config::{Described, Layer, Source};

pub fn describe(shard: &Shard, mut request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    // Or a small request could ask for one long answer many times.
    let mut seen = FxHashSet::default();
    request.resources.retain(|resource| seen.insert((resource.resource_type, resource.name.clone())));

    let describe = |ConfigResource { resource_type, name, keys }| match settings(shard, resource_type, &name) {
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

fn settings(shard: &Shard, resource_type: i8, name: &str) -> Result<Vec<Described>, Refusal> {
    let config = &shard.common.config;
    match resource_type {
        TOPIC_RESOURCE => {
            check_topic_name(name)?;
            let (metadata, unknown) = (shard.metadata(), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
            let topic =
                metadata.topic_named(name).ok_or_else(|| unknown.because(format!("there is no topic named {name}")))?;
            Ok(config.describe_topic(&topic.settings, topic.partitions[0].replicas.len()))
        }
        BROKER_RESOURCE if name.is_empty() => Ok(config.describe_cluster()),
        BROKER_RESOURCE if name == config.broker_id.to_string() => Ok(config.describe_broker()),
        BROKER_RESOURCE => {
            let message = format!("this is broker {}, and each broker describes only itself", config.broker_id);
            Err(ErrorCode::INVALID_REQUEST.because(message))
        }
        _ => Err(ErrorCode::INVALID_REQUEST.because("only topics and brokers have settings")),
    }
}

pub fn config(Described { name, layers, read_only }: Described, with_synonyms: bool) -> DescribedConfig {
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
    DescribedConfig { name: name.to_owned(), value, read_only, is_default, source, synonyms, ..Default::default() }
}
