//! Millrace's load generator, fault injector and audit, and the launcher of local clusters.

pub mod audit;
pub mod cluster;
mod command;
mod driver;
mod host;
mod html;
mod interrupt;
pub mod payload;
pub mod report;
mod run;
mod security;
mod sweep;
pub mod units;
pub mod workload;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub use command::Command;
pub use interrupt::Interrupt;
pub use run::HOOK_VARIABLES;
pub use security::SecurityFlags;

fn split_setting(text: &str) -> Result<(&str, &str)> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((key.trim(), value.trim())),
        _ => bail!("the setting {text:?} is not key=value"),
    }
}

/// A text file without its byte-order mark, and with any kind of line ending as `\n`.
fn read_text(path: &Path) -> Result<String> {
    Ok(millrace_wire::properties::decode(&read_bytes(path)?))
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    const LIMIT: u64 = 64 << 20;
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LIMIT).read_to_end(&mut bytes));
    let length = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!((length as u64) < LIMIT, "{} is too large, at 64 MiB or more", path.display());
    Ok(bytes)
}
