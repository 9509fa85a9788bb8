//! The file that says whose records a directory holds.

use std::io;
use std::path::Path;

use super::LogIdentity;
use super::layout::REPLICA;
use super::segment::unless_damaged;
use crate::runtime::disk::{Access, Buffer, Disk, SmallFile};

const FORMAT: SmallFile = SmallFile { kind: "replica", version: 1 };
const GENERATION_DIGITS: usize = 16;

/// Writes in place, with one sync, because failover waits for it. That is atomic: only the checksum and the
/// generation ever change, and both lie in the first sector.
pub async fn store(disk: &dyn Disk, dir: &Path, identity: &LogIdentity, generation: u64) -> io::Result<()> {
    let body = format!("{generation:0GENERATION_DIGITS$x}\n{}\n", serde_json::to_string(identity)?);
    let file = disk.open(&dir.join(REPLICA), Access::Buffered).await?;
    file.write(0, Buffer::from(&FORMAT.encode(body.as_bytes())[..]), true).await
}

/// The identity and generation, or `None` if the file is missing or damaged.
pub async fn load(disk: &dyn Disk, dir: &Path) -> io::Result<Option<(LogIdentity, u64)>> {
    Ok(unless_damaged(FORMAT.load(disk, &dir.join(REPLICA)).await)?.and_then(|body| {
        let (generation, identity) = str::from_utf8(&body).ok()?.split_at_checked(GENERATION_DIGITS)?;
        Some((serde_json::from_str(identity).ok()?, u64::from_str_radix(generation, 16).ok()?))
    }))
}
