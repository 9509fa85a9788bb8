//! `millrace quorum`: the tree that holds the cluster's state, and the voters that replicate it.

mod recover;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use millrace_client::{Admin, BrokerId};
use millrace_wire::Revision;
use millrace_wire::client::{NodeChange, QuorumBrokerInfo, QuorumMemberInfo, QuorumRole, QuorumStatusResponse};
use serde_json::{Value, json};

use super::client::{Brokers, Format, Output, while_output_is_read, write_json};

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
    #[command(flatten)]
    Ask(Question),
    /// After a majority of the voters is lost: make one stopped broker the only voter of a new quorum
    ///
    /// Stop every broker, and run this on one survivor only, with that broker's settings.
    Recover(recover::Args),
}

/// What a running cluster is asked.
#[derive(clap::Subcommand)]
enum Question {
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
    /// Print the Raft leader, the voters and the other brokers, as the broker that answers sees them
    Status {
        /// Ask the leader how far behind each broker is. This needs a majority of the voters
        #[arg(long)]
        lag: bool,
    },
    /// Make a running broker a voter, and wait until it has caught up
    AddVoter {
        #[arg(value_name = "ID", value_parser = clap::value_parser!(i32).range(0..))]
        broker: i32,
    },
    /// Take a broker's vote away, whether it is running or not
    RemoveVoter {
        #[arg(value_name = "ID", value_parser = clap::value_parser!(i32).range(0..))]
        broker: i32,
    },
    /// Save the quorum's state in a file, for `quorum recover --from`
    Export { file: PathBuf },
}

fn parse_path(text: &str) -> Result<String, String> {
    match text.strip_prefix('/') {
        Some(rest) => Ok(format!("/{}", rest.trim_end_matches('/'))),
        None => Err("a path starts with /, as in /brokers/ids".into()),
    }
}

pub fn run(Args { brokers, format, action }: Args) -> Result<()> {
    let question = match action {
        Action::Ask(question) => question,
        Action::Recover(args) => return recover::run(args, format),
    };
    brokers.administer(async |admin, output| {
        match question {
            Question::Ls { path } => {
                let children = admin.quorum_read(&path).await?.children;
                match format {
                    Format::Text => children.iter().try_for_each(|child| writeln!(output, "{child}"))?,
                    Format::Json => write_json(output, &children.into())?,
                }
            }
            Question::Get { path } => match admin.quorum_read(&path).await?.value {
                Some(value) => writeln!(output, "{value}")?,
                None => bail!("{path} has children but no value: list them with `millrace quorum ls {path}`"),
            },
            Question::Watch { path } => while_output_is_read(watch(admin, &path, format, output)).await?,
            Question::Status { lag: false } => write_status(output, &admin.quorum_status().await?, format)?,
            Question::Status { lag: true } => write_status(output, &admin.describe_quorum().await?, format)?,
            Question::AddVoter { broker } => {
                admin.add_voter(BrokerId(broker)).await?;
                write_status(output, &admin.describe_quorum().await?, format)?;
            }
            Question::RemoveVoter { broker } => {
                admin.remove_voter(BrokerId(broker)).await?;
                write_status(output, &admin.describe_quorum().await?, format)?;
            }
            Question::Export { file } => {
                let export = admin.export_quorum().await?;
                save(&file, &export.contents).with_context(|| format!("cannot write {}", file.display()))?;
                tracing::info!("saved revision {} of the quorum in {}", export.revision, file.display());
            }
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

/// The file is replaced whole, so that a failure leaves an earlier export as it was.
fn save(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
        return fs::write(path, contents);
    }
    let staged = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file = File::create_new(&staged)?;
    let saved = file.write_all(contents).and_then(|()| file.sync_all()).and_then(|()| fs::rename(&staged, path));
    saved.inspect_err(|_| _ = fs::remove_file(&staged))
}

fn role_name(role: QuorumRole) -> &'static str {
    match role {
        QuorumRole::VOTER => "voter",
        QuorumRole::JOINING => "joining",
        QuorumRole::LEAVING => "leaving",
        QuorumRole::STRAY => "stray",
        _ => "observer",
    }
}

fn write_status(output: &mut Output, status: &QuorumStatusResponse, format: Format) -> std::io::Result<()> {
    let QuorumStatusResponse { broker, leader, term, revision, members, brokers } = status;
    let lag = |it: &QuorumBrokerInfo| (it.revision > Revision(0)).then(|| revision.0.saturating_sub(it.revision.0));
    if format == Format::Json {
        let member = |it: &QuorumMemberInfo| {
            let role = if it.learner { "learner" } else { "voter" };
            json!({ "broker": it.broker, "raft_id": format!("{:016x}", it.raft_id), "role": role })
        };
        let described = |it: &QuorumBrokerInfo| {
            let (role, address) = (role_name(it.role), it.endpoint.to_string());
            json!({ "broker": it.broker, "role": role, "live": it.live, "address": address, "lag": lag(it) })
        };
        let (members, brokers): (Value, Value) =
            (members.iter().map(member).collect(), brokers.iter().map(described).collect());
        let status = json!({
            "broker": broker, "leader": leader, "term": term, "revision": revision, "members": members, "brokers": brokers
        });
        return write_json(output, &status);
    }
    let leader = if *leader == BrokerId::NONE { "none".into() } else { leader.to_string() };
    writeln!(output, "broker    {broker}\nleader    {leader}\nterm      {term}\nrevision  {revision}")?;
    for it in brokers {
        write!(output, "{:<9} {}", role_name(it.role), it.broker)?;
        // A cluster of one has no port for peers to know.
        if it.endpoint.port != 0 {
            write!(output, " at {}", it.endpoint.to_string().escape_debug())?;
        }
        if !it.live {
            write!(output, ", down")?;
        }
        if members.iter().any(|member| member.broker == it.broker && member.learner) {
            write!(output, ", catching up as a learner")?;
        }
        writeln!(output, "{}", lag(it).map(|lag| format!(", {lag} behind")).unwrap_or_default())?;
    }
    Ok(())
}
