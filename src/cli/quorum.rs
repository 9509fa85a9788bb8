//! `millrace quorum`: the tree that holds the cluster's state, and the voters that replicate it.

use std::io::Write;

use anyhow::{Result, bail};
use millrace_client::{Admin, BrokerId};
use millrace_wire::Revision;
use millrace_wire::client::{NodeChange, QuorumStatusResponse};
use serde_json::{Value, json};

use super::client::{self, Brokers, Format, Output, explain, while_output_is_read, write_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[arg(long, global = true, value_enum, default_value_t)]
    format: Format,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the names of a node's children, one a line
    Ls {
        #[arg(default_value = "/", value_parser = parse_path)]
        path: String,
    },
    /// Print a node's JSON
    Get {
        #[arg(value_parser = parse_path)]
        path: String,
    },
    /// Print the nodes at and under a path, then each change: revision, path and value
    Watch {
        #[arg(default_value = "/", value_parser = parse_path)]
        path: String,
    },
    /// Print the Raft leader, term and members, as the broker that answers sees them
    Status,
}

fn parse_path(text: &str) -> Result<String, String> {
    match text.strip_prefix('/') {
        Some(rest) => Ok(format!("/{}", rest.trim_end_matches('/'))),
        None => Err("a path starts with /, as in /brokers/ids".into()),
    }
}

pub fn run(Args { brokers, format, action }: Args) -> Result<()> {
    client::run(async |output| {
        let admin = Admin::connect(&brokers.config()).await.map_err(explain)?;
        match action {
            Action::Ls { path } => {
                let children = admin.quorum_read(&path).await?.children;
                match format {
                    Format::Text => children.iter().try_for_each(|child| writeln!(output, "{child}"))?,
                    Format::Json => write_json(output, &children.into())?,
                }
            }
            Action::Get { path } => match admin.quorum_read(&path).await?.value {
                Some(value) => writeln!(output, "{value}")?,
                None => bail!("{path} has children but no value: list them with `millrace quorum ls {path}`"),
            },
            Action::Watch { path } => while_output_is_read(watch(&admin, &path, format, output)).await?,
            Action::Status => write_status(output, &admin.quorum_status().await?, format)?,
        }
        Ok(())
    })
}

async fn watch(admin: &Admin, path: &str, format: Format, output: &mut Output) -> Result<()> {
    let mut seen = Revision(0);
    loop {
        let response = admin.quorum_watch(path, seen).await?;
        if response.snapshot && seen > Revision(0) {
            tracing::warn!("the changes after revision {seen} are gone, so the whole of {path} follows");
        }
        for NodeChange { revision, path, value } in response.changes {
            match format {
                Format::Text => writeln!(output, "{revision} {path} {}", value.as_deref().unwrap_or("deleted"))?,
                Format::Json => {
                    let deleted = value.is_none();
                    let value = value.map(|text| serde_json::from_str(&text).unwrap_or(Value::String(text)));
                    write_json(
                        output,
                        &json!({ "revision": revision, "path": path, "value": value, "deleted": deleted }),
                    )?;
                }
            }
        }
        output.flush()?;
        seen = response.revision;
    }
}

fn write_status(output: &mut Output, status: &QuorumStatusResponse, format: Format) -> std::io::Result<()> {
    let QuorumStatusResponse { broker, leader, term, revision, members } = status;
    let role = |learner| if learner { "learner" } else { "voter" };
    if format == Format::Json {
        let members: Value = members
            .iter()
            .map(|it| json!({ "broker": it.broker, "raft_id": format!("{:016x}", it.raft_id), "role": role(it.learner) }))
            .collect();
        let status =
            json!({ "broker": broker, "leader": leader, "term": term, "revision": revision, "members": members });
        return write_json(output, &status);
    }
    let leader = if *leader == BrokerId::NONE { "none".into() } else { leader.to_string() };
    writeln!(output, "broker    {broker}\nleader    {leader}\nterm      {term}\nrevision  {revision}")?;
    members
        .iter()
        .try_for_each(|it| writeln!(output, "{:<9} {} (raft id {:016x})", role(it.learner), it.broker, it.raft_id))
}
