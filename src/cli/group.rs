//! `millrace group`: consumer groups, their members and their offsets.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use millrace_client::{Admin, Group, GroupMember, Offset, Offsets, Position, TopicPartition};
use serde_json::{Value, json};

use super::client::{Brokers, Format, Output, write_json};
use super::position::{self, Place};
use super::table::{or_dash, printable, write_table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the groups' names
    List {
        /// With json, their states too
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Print a group's members, and each partition's offset, lag and owner
    Describe {
        group: String,

        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Set the offsets of a group that has no members, and print them
    Seek(Seek),
    /// Delete a group that has no members, with its offsets
    Delete {
        group: String,

        /// Delete only its offsets for this topic, to which no member may subscribe
        #[arg(long)]
        topic: Option<String>,
    },
}

#[derive(clap::Args)]
struct Seek {
    group: String,
    topic: String,

    /// Where to go on in each partition: an offset, the last N, milliseconds since 1970, or an age such as -10m
    #[arg(long, value_name = position::FORMS, allow_hyphen_values = true)]
    to: Place,

    /// Move only this partition
    #[arg(short, long, value_name = "N")]
    partition: Option<i32>,

    /// Print the offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(Args { brokers, action }: Args) -> Result<()> {
    brokers.administer(async |admin, output| match action {
        Action::List { format } => list(admin, format, output).await,
        Action::Describe { group, format } => describe(admin, &group, format, output).await,
        Action::Seek(args) => seek(admin, args, output).await,
        Action::Delete { group, topic: None } => Ok(admin.delete_group(&group).await?),
        Action::Delete { group, topic: Some(topic) } => {
            let mut offsets = admin.committed_offsets(&group).await?;
            offsets.retain(|at, _| *at.topic == topic);
            ensure!(!offsets.is_empty(), "group {group:?} has no offsets for topic {topic:?}");
            Ok(admin.delete_offsets(&group, &offsets.into_keys().collect()).await?)
        }
    })
}

async fn list(admin: &Admin, format: Format, output: &mut Output) -> Result<()> {
    let groups = admin.list_groups().await?;
    match format {
        Format::Json => {
            write_json(output, &groups.iter().map(|it| json!({ "group": it.group, "state": it.state })).collect())?
        }
        Format::Text => groups.iter().try_for_each(|it| writeln!(output, "{}", printable(&it.group)))?,
    }
    Ok(())
}

/// A partition that the group has an offset for, or has given to a member.
#[derive(Default)]
struct Row<'a> {
    offset: Option<Offset>,
    /// None while the partition is offline.
    end: Option<Offset>,
    owner: Option<&'a GroupMember>,
}

impl Row<'_> {
    fn lag(&self) -> Option<i64> {
        Some((self.end? - self.offset?).max(0))
    }
}

async fn describe(admin: &Admin, group: &str, format: Format, output: &mut Output) -> Result<()> {
    let group = admin.describe_group(group).await?;
    let rows = rows(admin, &group).await?;
    let (Group { id, state, generation, assignor, members, .. }, lag) =
        (&group, rows.values().filter_map(Row::lag).sum::<i64>());
    if format == Format::Json {
        let member = |it: &GroupMember| {
            json!({
                "member_id": it.member_id, "instance_id": it.instance_id, "client_id": it.client_id, "host": it.host,
                "topics": it.topics, "partitions": it.partitions.len(),
            })
        };
        let partition = |(at, row): (&TopicPartition, &Row)| {
            json!({
                "topic": &*at.topic, "partition": at.partition, "offset": row.offset, "end": row.end, "lag": row.lag(),
                "member_id": row.owner.map(|owner| &owner.member_id),
            })
        };
        let (members, partitions): (Value, Value) =
            (members.iter().map(member).collect(), rows.iter().map(partition).collect());
        let described = json!({
            "group": id, "state": state, "generation": generation, "assignor": assignor, "lag": lag,
            "members": members, "partitions": partitions,
        });
        return Ok(write_json(output, &described)?);
    }
    let assignor = if members.is_empty() { String::new() } else { format!(", assignor {assignor}") };
    writeln!(output, "{}", printable(&format!("group {id}: {state}, generation {generation}{assignor}, lag {lag}")))?;
    if !members.is_empty() {
        let member = |it: &GroupMember| {
            let count = it.partitions.len().to_string();
            [it.member_id.clone(), or_dash(it.instance_id.as_ref()), it.client_id.clone(), it.host.clone(), count]
        };
        writeln!(output)?;
        write_table(output, ["MEMBER", "INSTANCE", "CLIENT", "HOST", "PARTITIONS"], members.iter().map(member))?;
    }
    let partition = |(at, row): (&TopicPartition, &Row)| {
        let owner = or_dash(row.owner.map(|owner| &owner.member_id));
        [
            at.topic.to_string(),
            at.partition.to_string(),
            or_dash(row.offset),
            or_dash(row.end),
            or_dash(row.lag()),
            owner,
        ]
    };
    writeln!(output)?;
    Ok(write_table(output, ["TOPIC", "PARTITION", "OFFSET", "END", "LAG", "MEMBER"], rows.iter().map(partition))?)
}

async fn rows<'a>(admin: &Admin, group: &'a Group) -> Result<BTreeMap<TopicPartition, Row<'a>>> {
    let mut rows = BTreeMap::<_, Row>::new();
    for (at, committed) in admin.committed_offsets(&group.id).await? {
        rows.entry(at).or_default().offset = Some(committed.offset);
    }
    for member in &group.members {
        member.partitions.iter().for_each(|at| rows.entry(at.clone()).or_default().owner = Some(member));
    }
    for topic in admin.list_topics().await? {
        let name = std::sync::Arc::<str>::from(topic.name);
        let online = topic.partitions.iter().filter(|state| state.leader != millrace_client::BrokerId::NONE);
        let wanted: Vec<_> = online
            .map(|state| state.index)
            .filter(|&index| rows.contains_key(&TopicPartition::new(name.clone(), index)))
            .collect();
        if !wanted.is_empty() {
            for (&index, end) in wanted.iter().zip(admin.offsets_in(&name, &wanted, Position::End).await?) {
                rows.entry(TopicPartition::new(name.clone(), index)).or_default().end = Some(end);
            }
        }
    }
    Ok(rows)
}

async fn seek(admin: &Admin, Seek { group, topic, to, partition, dry_run }: Seek, output: &mut Output) -> Result<()> {
    let partitions = position::partitions(admin, &topic, partition).await?;
    let offsets = to.offsets(admin, &topic, &partitions).await?;
    if let Place::At(Position::Offset(offset)) = to {
        let starts = admin.offsets_in(&topic, &partitions, Position::Start).await?;
        let ends = admin.offsets_in(&topic, &partitions, Position::End).await?;
        for ((partition, start), end) in partitions.iter().zip(starts).zip(ends) {
            let is_inside = (start..=end).contains(&offset);
            ensure!(
                is_inside,
                "offset {offset} is outside {topic}-{partition}, which starts at {start} and ends at {end}"
            );
        }
    }
    let names = partitions.into_iter().map(|partition| TopicPartition::new(topic.as_str(), partition));
    let new: Offsets = names.zip(offsets.into_iter().map(Into::into)).collect();
    let old = admin.committed_offsets(&group).await?;
    if !dry_run {
        admin.alter_offsets(&group, new.clone()).await?;
    }
    let rows = new.iter().map(|(at, new)| {
        [at.partition.to_string(), or_dash(old.get(at).map(|old| old.offset)), new.offset.to_string()]
    });
    Ok(write_table(output, ["PARTITION", "FROM", "TO"], rows)?)
}
