//! `millrace log`: segment files, read without a broker.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use millrace_wire::batch::{Marker, Record, Visibility};
use serde_json::json;

use super::client::{self, Format, Output, write_json};
use super::record;
use crate::log::offline::{self, Found, Report};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a line for each sound batch, and report the others
    Dump {
        /// Print a line for each record instead. `produce --format json` reads their JSON
        #[arg(long)]
        records: bool,

        /// Leave out the records of transactions that are aborted, or that do not end in these files
        #[arg(long, requires = "records")]
        committed: bool,

        #[command(flatten)]
        input: Input,
    },
    /// Check every checksum, record, offset and index, and exit 1 if any is damaged
    Verify(Input),
}

#[derive(clap::Args)]
struct Input {
    /// A segment's .log file, a partition's directory or a data directory, of a broker that is stopped
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(Args { action }: Args) -> Result<()> {
    let (Action::Dump { input, .. } | Action::Verify(input)) = &action;
    let mut runs = Vec::new();
    for path in &input.paths {
        let found = offline::find(path).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        ensure!(!found.is_empty(), "there are no segments in {}", path.display());
        runs.extend(found);
    }
    let (mut checked, mut damaged, total) = (0, 0, runs.iter().map(|run| run.files.len()).sum::<usize>());
    client::run(async |output| {
        for mut run in runs {
            let mut visibility = match action {
                Action::Dump { committed: true, .. } => run.clone().only_committed()?,
                _ => Visibility::default(),
            };
            for file in std::mem::take(&mut run.files) {
                let report = run.check(&file, |batch| match action {
                    Action::Dump { records: false, .. } => write_batch(output, &file, &batch, input.format),
                    Action::Dump { .. } if !visibility.shows(&batch.header, &batch.bytes) => Ok(()),
                    Action::Dump { .. } => batch.records().try_for_each(|it| write_record(output, &it, input.format)),
                    Action::Verify(_) => Ok(()),
                })?;
                (checked, damaged) = (checked + 1, damaged + usize::from(!report.faults.is_empty()));
                if let Action::Verify(_) = action {
                    write_report(output, &file, &report, input.format)?;
                }
                output.flush()?;
                for fault in &report.faults {
                    let _ = writeln!(io::stderr(), "{}: {fault}", file.display());
                }
            }
        }
        Ok(())
    })?;
    ensure!(damaged == 0, "{damaged} of {checked} segments are damaged");
    // Or `verify | head` would vouch for segments that it never read.
    let is_whole = checked == total || matches!(action, Action::Dump { .. });
    ensure!(is_whole, "the output was closed after {checked} of {total} segments");
    Ok(())
}

fn write_batch(output: &mut Output, file: &Path, batch: &Found, format: Format) -> io::Result<()> {
    let Found { position, header, bytes } = batch;
    let marker = Marker::parse(bytes);
    let fields = [
        ("position", json!(position)),
        ("base_offset", json!(header.base_offset)),
        ("last_offset", json!(header.last_offset())),
        ("records", json!(header.record_count)),
        ("bytes", json!(header.size)),
        ("compression", json!(header.compression().ok().map(|codec| codec.to_string()))),
        ("leader_epoch", json!(header.leader_epoch.0)),
        ("producer_id", json!(header.producer_id.0)),
        ("producer_epoch", json!(header.producer_epoch.0)),
        ("base_sequence", json!(header.base_sequence)),
        ("max_timestamp", json!(header.max_timestamp)),
        ("timestamp_type", json!(if header.has_log_append_time() { "LogAppendTime" } else { "CreateTime" })),
        ("transactional", json!(header.is_transactional())),
        ("marker", json!(marker.map(|marker| if marker.committed { "commit" } else { "abort" }))),
        ("coordinator_epoch", json!(marker.map(|marker| marker.coordinator_epoch))),
    ];
    if format == Format::Json {
        return write_json(output, &fields.into_iter().chain([("file", json!(file.to_string_lossy()))]).collect());
    }
    write!(output, "{}:", file.display())?;
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        write!(output, " {name}={}", value.to_string().trim_matches('"'))?;
    }
    writeln!(output)
}

fn write_record(output: &mut Output, record: &Record, format: Format) -> io::Result<()> {
    let Record { offset, timestamp, key, value, headers } = record;
    if format == Format::Json {
        return write_json(output, &record::to_json(*offset, *timestamp, key.as_deref(), value.as_deref(), headers));
    }
    let (key, value) = (quoted(key.as_deref()), quoted(value.as_deref()));
    write!(output, "offset={offset} timestamp={timestamp} key={key} value={value}")?;
    for (name, value) in headers.iter() {
        write!(output, " {name:?}={}", quoted(value))?;
    }
    writeln!(output)
}

/// With escapes, so that a record stays on its line and cannot drive the terminal.
fn quoted(bytes: Option<&[u8]>) -> String {
    match bytes.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)) {
        None => "null".to_owned(),
        Some(Ok(text)) => format!("{text:?}"),
        Some(Err(bytes)) => format!("\"{}\"", bytes.escape_ascii()),
    }
}

fn write_report(output: &mut Output, file: &Path, report: &Report, format: Format) -> io::Result<()> {
    if format == Format::Json {
        let mut line = json!(report);
        line["file"] = json!(file.to_string_lossy());
        return write_json(output, &line);
    }
    let Report { batches, records, bytes, first_offset, last_offset, faults } = report;
    let verdict = if faults.is_empty() { "ok" } else { "DAMAGED" };
    let offsets = first_offset.zip(*last_offset).map(|(first, last)| format!(", offsets {first} to {last}"));
    let offsets = offsets.unwrap_or_default();
    writeln!(output, "{verdict:<7} {}: {batches} batches, {records} records, {bytes} bytes{offsets}", file.display())
}
