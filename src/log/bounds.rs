//! What retention, compaction and damage have done to a replica, and the files that say so.

use std::io;
use std::path::Path;

use millrace_wire::Offset;
use serde::{Deserialize, Serialize};

use super::layout::{BOUNDS, ORIGIN, segment_file};
use super::segment::{History, unless_damaged};
use crate::runtime::disk::{Disk, SmallFile};

pub const FORMAT: SmallFile = SmallFile { kind: "bounds", version: 1 };
const ORIGIN_FORMAT: SmallFile = SmallFile { kind: "origin", version: 1 };

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    pub start: Offset,
    /// No record below this has a later one of its key below this.
    pub cleaned: Offset,
    /// Only batches that end by this may follow a gap. A batch's checksum does not cover its offset, so elsewhere a
    /// gap is damage.
    pub gaps_to: Offset,
    /// In the order of their offsets.
    pub tombstones: Vec<Tombstones>,
    /// The base of the first segment that is known to be damaged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damaged: Option<Offset>,
}

/// A range of offsets with tombstones, and when compaction first passed them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstones {
    pub from: Offset,
    pub below: Offset,
    pub since_ms: i64,
}

impl Bounds {
    /// `None` if the file is damaged. A replica that was never cleaned has none.
    pub async fn load(disk: &dyn Disk, dir: &Path) -> io::Result<Option<Self>> {
        unless_damaged(FORMAT.load_json(disk, &dir.join(BOUNDS)).await.map(|found| Some(found.unwrap_or_default())))
    }

    pub async fn store(&self, disk: &dyn Disk, dir: &Path) -> io::Result<()> {
        FORMAT.store_json(disk, &dir.join(BOUNDS), self).await
    }

    /// Forgets what it says of offsets from `end` on, which will be used again.
    pub fn cut(&mut self, end: Offset) {
        for offset in [&mut self.start, &mut self.cleaned, &mut self.gaps_to] {
            *offset = end.min(*offset);
        }
        self.damaged = self.damaged.filter(|&base| base < end);
        self.tombstones.retain_mut(|range| {
            range.below = range.below.min(end);
            range.from < range.below
        });
    }
}

/// Makes `base` the first segment, whatever lies before it. `history` is that of all earlier batches, as JSON.
pub async fn store_origin(disk: &dyn Disk, dir: &Path, base: Offset, history: &[u8]) -> io::Result<()> {
    ORIGIN_FORMAT.store(disk, &segment_file(dir, base, ORIGIN), history).await
}

/// A damaged one costs only the memory of producers and epochs that have no batch left.
pub async fn load_origin(disk: &dyn Disk, dir: &Path, base: Offset) -> io::Result<History> {
    Ok(unless_damaged(ORIGIN_FORMAT.load_json(disk, &segment_file(dir, base, ORIGIN)).await)?.unwrap_or_default())
}
