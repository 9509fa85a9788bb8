//! `millrace topic`: create, list, describe and delete.

use std::io::{self, Write};

use anyhow::Result;
use millrace_client::{Admin, BrokerId, NewTopic, Setting, TopicState};
use serde_json::{Map, Value, json};

use super::client::{self, Brokers, Format, Output, explain, parse_pair, write_json};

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
    /// Print a topic's settings, and each partition's leader, replicas and ISR
    Describe {
        name: String,

        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Delete a topic and its records
    Delete { name: String },
}

pub fn run(Args { brokers, action }: Args) -> Result<()> {
    client::run(async |output| {
        let admin = Admin::connect(&brokers.config()).await.map_err(explain)?;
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
                match format {
                    Format::Text => write_table(output, &topic)?,
                    Format::Json => write_json(output, &to_json(&topic))?,
                }
            }
            Action::Delete { name } => admin.delete_topic(&name).await?,
        }
        Ok(())
    })
}

fn write_table(output: &mut Output, topic: &TopicState) -> io::Result<()> {
    writeln!(output, "topic {} (id {})", topic.name, topic.id)?;
    for Setting { name, value } in &topic.settings {
        writeln!(output, "{name}={value}")?;
    }
    let list = |brokers: &[BrokerId]| match brokers {
        [] => "-".into(),
        _ => brokers.iter().map(BrokerId::to_string).collect::<Vec<_>>().join(","),
    };
    let mut row = |[partition, leader, epoch, replicas, isr, elr]: [String; 6]| {
        writeln!(output, "{partition:<10} {leader:<7} {epoch:<6} {replicas:<12} {isr:<12} {elr}")
    };
    row(["partition", "leader", "epoch", "replicas", "isr", "elr"].map(String::from))?;
    topic.partitions.iter().try_for_each(|state| {
        let leader = if state.leader == BrokerId::NONE { "none".into() } else { state.leader.to_string() };
        let (index, epoch) = (state.index.to_string(), state.leader_epoch.to_string());
        row([index, leader, epoch, list(&state.replicas), list(&state.isr), list(&state.elr)])
    })
}

fn to_json(topic: &TopicState) -> Value {
    let settings: Map<_, _> = topic.settings.iter().map(|it| (it.name.clone(), it.value.as_str().into())).collect();
    let partitions = topic.partitions.iter().map(|state| {
        json!({
            "partition": state.index,
            "leader": state.leader,
            "leader_epoch": state.leader_epoch,
            "replicas": state.replicas,
            "isr": state.isr,
            "elr": state.elr,
        })
    });
    json!({ "name": topic.name, "id": topic.id, "settings": settings, "partitions": partitions.collect::<Value>() })
}
