//! The names of things in a data directory.
//!
//! A topic's directories end in `-<digits>`, and no other name at the top may.

use std::path::{Path, PathBuf};

use millrace_wire::{Offset, PartitionId};

use super::LogIdentity;

pub const BOUNDS: &str = "bounds";
pub const CHECKPOINTS: &str = "checkpoints";
pub const JOURNAL: &str = "journal";
pub const LOSSY: &str = "lossy";
pub const REPLICA: &str = "replica";

pub const LOG: &str = "log";
pub const INDEX: &str = "index";
pub const TIME_INDEX: &str = "timeindex";
/// Only for a segment with markers that abort records.
pub const TXN_INDEX: &str = "txnindex";
pub const SUMMARY: &str = "summary";
pub const SEGMENT_FILES: [&str; 5] = [LOG, INDEX, TIME_INDEX, TXN_INDEX, SUMMARY];
/// The one with the highest offset names the first segment.
pub const ORIGIN: &str = "origin";
/// The summary of a compacted segment that is taking the place of others.
pub const SWAP: &str = "swap";
/// Ends the names of that segment's other files until then.
pub const STAGED: &str = ".cleaned";

pub fn replica_dir(root: &Path, identity: &LogIdentity) -> PathBuf {
    root.join(format!("{}-{}", identity.topic, identity.partition.index))
}

/// Where a replica is made, and where it stays while a deleted topic of the same name holds its proper place.
pub fn staged_dir(root: &Path, partition: PartitionId) -> PathBuf {
    root.join(format!("{partition}.staged"))
}

pub fn deleted_dir(root: &Path, partition: PartitionId) -> PathBuf {
    root.join(format!("{partition}.deleted"))
}

pub fn is_replica_dir(name: &str) -> bool {
    name.ends_with(".staged") || name.rsplit_once('-').is_some_and(|(_, index)| index.parse::<u32>().is_ok())
}

pub fn is_deleted_dir(name: &str) -> bool {
    name.strip_suffix(".deleted").is_some_and(is_replica_dir)
}

pub fn segment_name(base: Offset, extension: &str) -> String {
    format!("{:020}.{extension}", base.0)
}

pub fn segment_file(dir: &Path, base: Offset, extension: &str) -> PathBuf {
    dir.join(segment_name(base, extension))
}

pub fn staged_file(dir: &Path, base: Offset, extension: &str) -> PathBuf {
    dir.join(segment_name(base, extension) + STAGED)
}

/// The base offset and extension in the name of a segment's file.
pub fn parse_segment_name(name: &str) -> Option<(Offset, &str)> {
    let (digits, extension) = name.split_once('.')?;
    let base = Offset(digits.parse().ok().filter(|&base| base >= 0)?);
    (segment_name(base, extension) == name).then_some((base, extension))
}

pub fn checkpoint_file(root: &Path, shard: u16, shards: u16) -> PathBuf {
    root.join(CHECKPOINTS).join(format!("{shard}-of-{shards}"))
}

pub fn parse_checkpoint_name(name: &str) -> Option<(u16, u16)> {
    let (shard, shards) = name.split_once("-of-")?;
    Some((shard.parse().ok()?, shards.parse().ok()?)).filter(|(shard, shards)| shard < shards)
}

pub fn journal_file(root: &Path, shard: u16, number: u8) -> PathBuf {
    root.join(JOURNAL).join(format!("{shard}-{number}"))
}

pub fn parse_journal_name(name: &str) -> Option<(u16, u8)> {
    let (shard, number) = name.split_once('-')?;
    Some((shard.parse().ok()?, number.parse().ok()?))
}
