//! `millrace quorum recover`: a new quorum from one stopped broker.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use millrace_wire::BrokerId;

use crate::broker::recovery::{self, Report, Request};
use crate::cli::client::{self, Format, Output, parse_broker, write_json};
use crate::cli::serve::Serve;
use crate::cli::table::ids;

/// Of each list. JSON has them all.
const NAMES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    survivor: Serve,

    /// Brokers whose data is gone for good. They are taken out of the partitions, which otherwise wait for them
    #[arg(long, value_name = "ID,...", value_delimiter = ',', value_parser = parse_broker)]
    lost: Vec<BrokerId>,

    /// A file from `quorum export`, for when the survivor's own quorum log is lost or older
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,

    /// With neither a quorum log nor an export, make the topics again from the partitions' directories
    #[arg(long, conflicts_with = "from")]
    without_metadata: bool,

    /// Show the outcome, and leave the quorum as it is
    #[arg(long)]
    dry_run: bool,
}

pub fn run(Args { survivor, lost, from, without_metadata, dry_run }: Args, format: Format) -> Result<()> {
    let config = survivor.config()?;
    let is_guarded = config.access.enforces_acls || config.listeners.iter().any(|listener| listener.sasl.is_some());
    let export = from.as_ref().map(|path| path.display().to_string());
    let report =
        recovery::run(&config, &Request { from, without_metadata, lost: lost.into_iter().collect(), dry_run })?;
    if (report.source.is_none() || report.source == export) && is_guarded {
        tracing::warn!(
            "no user's credentials are left, and the ACLs may be out of date: set initial.user to a new name"
        );
    }
    if !dry_run {
        tracing::info!("broker {} is now the only voter: start it, then the others, and add voters", report.broker);
    }
    client::run(async |output| match format {
        Format::Text => Ok(write_report(output, &report)?),
        Format::Json => Ok(write_json(output, &serde_json::to_value(&report)?)?),
    })
}

fn write_report(output: &mut Output, Report { source, revision, outlook, .. }: &Report) -> io::Result<()> {
    match source {
        Some(file) => writeln!(output, "{} partitions, from revision {revision} in {file}", outlook.partitions)?,
        None => writeln!(output, "{} partitions, from their directories", outlook.partitions)?,
    }
    if !outlook.awaited.is_empty() {
        let awaited = ids(&Vec::from_iter(outlook.awaited.iter().copied()));
        writeln!(output, "partitions on the brokers {awaited} wait for them to start, with or without their data")?;
    }
    for (names, meaning) in [
        (&outlook.doubtful, "may lack acknowledged records, since no remaining replica is known to be in sync"),
        (&outlook.gone, "have lost every replica, and stay offline until brokers with those ids start"),
        (&outlook.adopted, "are topics found only on disk, so check their settings and partition counts"),
    ] {
        if !names.is_empty() {
            let (shown, rest) = names.split_at(names.len().min(NAMES_SHOWN));
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            writeln!(output, "these {meaning}: {}{more}", shown.join(", "))?;
        }
    }
    Ok(())
}
