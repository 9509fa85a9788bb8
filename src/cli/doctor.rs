//! `millrace doctor`: whether this host suits a broker.

mod findings;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use anyhow::{Result, ensure};

use super::client::Format;
use super::serve::Serve;
use crate::runtime::survey::Survey;
use findings::{Finding, Status};

#[derive(clap::Args)]
#[command(after_help = "Give it the broker's settings, and run it as the broker's user: it examines log.dirs and \
                        metadata.log.dir. Exit status: 1 if a broker could not start here, else 0.")]
pub struct Args {
    #[command(flatten)]
    broker: Serve,

    /// How to print the findings
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let config = args.broker.config()?;
    let mut dirs = vec![config.log_dir.as_path(), &config.metadata_log_dir];
    dirs.dedup();
    let findings = findings::judge(&Survey::take(&dirs));
    let output = match args.format {
        Format::Text => findings.iter().map(line).collect(),
        Format::Json => serde_json::json!({ "findings": findings }).to_string() + "\n",
    };
    // The exit status is of use even if the reader has gone away.
    let _ = io::stdout().write_all(output.as_bytes());
    ensure!(findings.iter().all(|finding| finding.status != Status::Fail), "a broker cannot start on this host");
    Ok(())
}

fn line(Finding { check, status, found, fix }: &Finding) -> String {
    let status = match status {
        Status::Ok => "ok",
        Status::Unknown => "?",
        Status::Warn => "WARN",
        Status::Fail => "FAIL",
    };
    let fix = fix.as_ref().map(|fix| format!("{:21}fix: {fix}\n", "")).unwrap_or_default();
    format!("{status:<5} {check:<14} {found}\n{fix}")
}
