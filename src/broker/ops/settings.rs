//! The settings in force for a topic, this broker or the cluster.

use millrace_wire::common::check_topic_name;
use millrace_wire::settings::{DescribeSettingsRequest, DescribeSettingsResponse, SettingInForce};
use millrace_wire::{BrokerId, ErrorCode, Refusal};

use crate::broker::shard::Shard;
use crate::config::{Described, Layer, Source};

impl Shard {
    pub fn settings(
        &self,
        DescribeSettingsRequest { topic, broker }: &DescribeSettingsRequest,
    ) -> Result<Vec<Described>, Refusal> {
        let config = self.config();
        match topic {
            Some(name) => {
                check_topic_name(name)?;
                let (metadata, unknown) = (self.metadata(), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
                let topic = metadata
                    .topic_named(name)
                    .ok_or_else(|| unknown.because(format!("there is no topic named {name}")))?;
                Ok(config.describe_topic(&topic.settings, topic.partitions[0].target().len()))
            }
            None if *broker == BrokerId::NONE => Ok(config.describe_cluster()),
            None if *broker == config.broker_id => Ok(config.describe_broker()),
            None => {
                let message = format!("this is broker {}, and each broker describes only itself", config.broker_id);
                Err(ErrorCode::INVALID_REQUEST.because(message))
            }
        }
    }

    pub fn settings_in_force(&self, request: &DescribeSettingsRequest) -> Result<DescribeSettingsResponse, Refusal> {
        let in_force = |Described { name, mut layers, read_only, .. }| {
            let Layer { value, source, .. } = layers.swap_remove(0);
            let source = match source {
                Source::Topic => "topic",
                Source::Broker => "broker",
                Source::Cluster => "cluster",
                Source::File => "file",
                Source::Default => "default",
            };
            SettingInForce { name: name.to_owned(), value, source: source.to_owned(), read_only }
        };
        Ok(DescribeSettingsResponse { settings: self.settings(request)?.into_iter().map(in_force).collect() })
    }
}
