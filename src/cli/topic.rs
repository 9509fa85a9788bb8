//! `millrace topic`: create, list, describe, change and delete.

use std::io::{self, Write};

use anyhow::Result;
use millrace_client::{Logs, NewTopic, Owner, Setting, TopicState};
use millrace_loadgen::units::show_bytes;
use millrace_wire::{PartitionId, PartitionState};
use serde_json::{Map, Value, json};

use super::client::{Brokers, Format, Output, parse_pair, write_json};
use super::rebalance;
use super::settings::{self, Edits};
use super::table::{id_or_none, ids, or_dash, printable, write_table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a topic
    Create {
        name: String,

        /// How many partitions [default: the broker's num.partitions]
        #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
        partitions: Option<i32>,

        /// How many copies of each [default: the broker's default.replication.factor]
        #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
        replication_factor: Option<i16>,

        /// A setting for the topic
        #[arg(short, long = "config", value_name = "KEY=VALUE", value_parser = parse_pair)]
        config: Vec<(String, String)>,
    },
    /// Print the topics' names, one a line
    List {
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Print a topic's settings, and each partition's leader, replicas, ISR, offsets and size
    Describe {
        name: String,

        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Print each of a topic's settings, and where it comes from
    Settings {
        name: String,

        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Change a topic's settings
    Alter {
        name: String,

        #[command(flatten)]
        edits: Edits,
    },
    /// Give a topic more partitions. Keys then go to other partitions than before
    AddPartitions {
        name: String,

        /// How many it is to have in all
        #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
        partitions: i32,
    },
    /// Give each of a topic's partitions more replicas, or fewer
    Replicate {
        name: String,

        /// How many copies each is to have
        #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
        replication_factor: u16,

        #[command(flatten)]
        options: rebalance::Options,
    },
    /// Delete a topic and its records
    Delete { name: String },
}

pub fn run(Args { brokers, action }: Args) -> Result<()> {
    brokers.administer(async |admin, output| {
        match action {
            Action::Create { name, partitions, replication_factor, config } => {
                let settings = config.into_iter().map(|(name, value)| Setting { name, value }).collect();
                let (partitions, replication_factor) = (partitions.unwrap_or(-1), replication_factor.unwrap_or(-1));
                admin
                    .create_topic(NewTopic { name, partitions, replication_factor, settings, ..Default::default() })
                    .await?;
            }
            Action::List { format } => {
                let mut names = admin.list_topics().await?.into_iter().map(|topic| topic.name);
                match format {
                    Format::Text => names.try_for_each(|name| writeln!(output, "{name}"))?,
                    Format::Json => write_json(output, &names.collect())?,
                }
            }
            Action::Describe { name, format } => {
                let topic = admin.describe_topic(&name).await?;
                let mut holders = admin.brokers().await?;
                holders.retain(|broker| topic.partitions.iter().any(|state| state.replicas.contains(&broker.id)));
                let logs = admin.logs(&holders).await;
                match format {
                    Format::Text => write_text(output, &topic, &logs)?,
                    Format::Json => write_json(output, &to_json(&topic, &logs))?,
                }
            }
            Action::Settings { name, format } => settings::show(admin, Owner::Topic(&name), format, output).await?,
            Action::Alter { name, edits } => edits.apply(admin, Owner::Topic(&name)).await?,
            Action::AddPartitions { name, partitions } => admin.add_partitions(&name, partitions).await?,
            Action::Replicate { name, replication_factor, options } => {
                rebalance::replicate(admin, &name, replication_factor.into(), &options, output).await?;
            }
            Action::Delete { name } => admin.delete_topic(&name).await?,
        }
        Ok(())
    })
}

/// Offsets and sizes are the leader's.
fn write_text(output: &mut Output, topic: &TopicState, logs: &Logs) -> io::Result<()> {
    writeln!(output, "topic {} (id {})", topic.name, topic.id)?;
    for Setting { name, value } in &topic.settings {
        writeln!(output, "{name}={}", printable(value))?;
    }
    let row = |state: &PartitionState| {
        let log = logs.get(state.leader, PartitionId { topic: topic.id, index: state.index });
        [
            state.index.to_string(),
            id_or_none(state.leader),
            state.leader_epoch.to_string(),
            ids(&state.replicas),
            ids(&state.isr),
            ids(&state.elr),
            or_dash(log.map(|log| log.start_offset)),
            or_dash(log.map(|log| log.high_watermark)),
            or_dash(log.map(|log| log.end_offset)),
            or_dash(log.map(|log| show_bytes(log.size_bytes))),
        ]
    };
    let headings = ["partition", "leader", "epoch", "replicas", "isr", "elr", "start", "watermark", "end", "size"];
    write_table(output, headings, topic.partitions.iter().map(row))?;
    let mut moving = topic.partitions.iter().filter(|state| state.is_moving());
    moving.try_for_each(|state| writeln!(output, "partition {} is moving to {}", state.index, ids(state.target())))
}

fn to_json(topic: &TopicState, logs: &Logs) -> Value {
    let settings: Map<_, _> = topic.settings.iter().map(|it| (it.name.clone(), it.value.as_str().into())).collect();
    let partitions = topic.partitions.iter().map(|state| {
        let log = |broker| logs.get(broker, PartitionId { topic: topic.id, index: state.index });
        let replica = |&broker| {
            log(broker)
                .map(|log| json!({ "broker": broker, "end_offset": log.end_offset, "size_bytes": log.size_bytes }))
        };
        let leader = log(state.leader);
        json!({
            "partition": state.index,
            "leader": state.leader,
            "leader_epoch": state.leader_epoch,
            "replicas": state.replicas,
            "isr": state.isr,
            "elr": state.elr,
            "adding": state.adding,
            "removing": state.removing,
            "start_offset": leader.map(|log| log.start_offset),
            "high_watermark": leader.map(|log| log.high_watermark),
            "end_offset": leader.map(|log| log.end_offset),
            "size_bytes": leader.map(|log| log.size_bytes),
            "logs": state.replicas.iter().filter_map(replica).collect::<Value>(),
        })
    });
    json!({ "name": topic.name, "id": topic.id, "settings": settings, "partitions": partitions.collect::<Value>() })
}
