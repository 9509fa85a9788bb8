//! The filesystem under a broker, as all its threads see it: how full it is, and whether a drill is on.
//!
//! Below a floor of free space the broker takes no new records. Another program can take the rest at any moment, so a
//! reserve is held in a file without a name, and given back when nothing else is left.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::fs::FallocateFlags;

use super::Caching;
use crate::runtime::probe::scratch_file;

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const RESERVE_BYTES: u64 = 32 << 20;
/// Records never take the last of the space. It is for the quorum's log, and for what a deletion must store first.
const KEPT_BYTES: u64 = RESERVE_BYTES / 2;
/// How long after its last try a write still counts as waiting for space.
const STARVED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Drill {
    Stall,
    Full,
    Fail,
}

#[derive(Debug, Default)]
pub struct Volume {
    full: AtomicBool,
    drilling: AtomicBool,
    holding_markers: AtomicBool,
    seen: Mutex<Seen>,
}

#[derive(Debug, Default)]
struct Seen {
    /// The size and the free bytes at the last look.
    space: Option<[u64; 2]>,
    /// At the last look, less what has been granted since.
    free_bytes: u64,
    /// An operation has been refused for lack of space since the last look.
    ran_out: bool,
    starved_at: Option<Instant>,
    drill: Option<Drill>,
}

impl Volume {
    /// Keeps it up to date from a thread of its own, until the process ends. The floor is at most a tenth of the size.
    pub fn watch(
        dir: PathBuf,
        floor_bytes: u64,
        drill_file: Option<PathBuf>,
        hold_file: Option<PathBuf>,
    ) -> io::Result<Arc<Self>> {
        let volume = Arc::<Self>::default();
        let mut watcher = Watcher { volume: volume.clone(), dir, floor_bytes, drill_file, hold_file, reserve: None };
        watcher.look();
        thread::Builder::new().name("volume".to_owned()).spawn(move || {
            loop {
                thread::sleep(LOOK_INTERVAL);
                watcher.look();
            }
        })?;
        Ok(volume)
    }

    pub fn is_full(&self) -> bool {
        self.full.load(Relaxed)
    }

    /// As [`space`](super::space) last gave it. This never waits for the filesystem.
    pub fn space(&self) -> Option<[u64; 2]> {
        self.seen().space
    }

    /// Whether a drill keeps transactions from getting their markers.
    pub fn holds_markers(&self) -> bool {
        self.holding_markers.load(Relaxed)
    }

    /// Whether a write waits for space, which can make a sound disk look stuck.
    pub fn is_starved(&self) -> bool {
        self.is_full() && self.seen().starved_at.is_some_and(|at| at.elapsed() < STARVED_FOR)
    }

    /// Takes in a measurement, and says whether the space has run out. It takes a quarter more than the floor to stop
    /// being full, so that the answer does not flap.
    pub fn observe(&self, free_bytes: u64, floor_bytes: u64) -> bool {
        let mut seen = self.seen();
        seen.free_bytes = free_bytes;
        let ran_out = std::mem::take(&mut seen.ran_out) || free_bytes < KEPT_BYTES;
        let needed = floor_bytes + if self.is_full() { floor_bytes / 4 } else { 0 };
        self.full.store(ran_out || free_bytes < needed, Relaxed);
        ran_out
    }

    pub(super) fn note_refusal(&self) {
        let mut seen = self.seen();
        (seen.free_bytes, seen.ran_out, seen.starved_at) = (0, true, Some(Instant::now()));
        self.full.store(true, Relaxed);
    }

    /// Whether this many bytes of records may be written now.
    pub(super) fn grant(&self, bytes: u64) -> bool {
        if !self.is_full() {
            return true;
        }
        let mut seen = self.seen();
        let fits = seen.free_bytes >= KEPT_BYTES + bytes;
        if fits {
            seen.free_bytes -= bytes;
        } else {
            seen.starved_at = Some(Instant::now());
        }
        fits
    }

    pub(super) fn drill(&self) -> Option<Drill> {
        if self.drilling.load(Relaxed) { self.seen().drill } else { None }
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().expect("a panic ends the process")
    }
}

struct Watcher {
    volume: Arc<Volume>,
    dir: PathBuf,
    floor_bytes: u64,
    drill_file: Option<PathBuf>,
    hold_file: Option<PathBuf>,
    reserve: Option<fs::File>,
}

impl Watcher {
    fn look(&mut self) {
        self.follow_hold();
        let drill = self.follow_drill();
        let Ok([size_bytes, free_bytes]) = super::space(&self.dir) else { return };
        let floor_bytes = self.floor_bytes.min(size_bytes / 10);
        let (free_bytes, floor_bytes) = match drill {
            Some(Drill::Full) => (free_bytes.min(RESERVE_BYTES), floor_bytes.max(2 * RESERVE_BYTES)),
            _ => (free_bytes, floor_bytes),
        };
        self.volume.seen().space = Some([size_bytes, free_bytes]);
        let was_full = self.volume.is_full();
        let ran_out = self.volume.observe(free_bytes, floor_bytes);
        let (dir, free_mib) = (self.dir.display(), free_bytes >> 20);
        if ran_out && self.reserve.take().is_some() {
            tracing::error!("the disk of {dir} has no space left: refusing new records, and using the reserve");
        } else if self.volume.is_full() && !was_full {
            tracing::error!(
                "the disk of {dir} is full, with {free_mib} MiB free: refusing new records until it has room"
            );
        } else if was_full && !self.volume.is_full() {
            tracing::info!("the disk of {dir} has room again, with {free_mib} MiB free");
        }
        let can_spare = free_bytes >= floor_bytes.max(RESERVE_BYTES) + RESERVE_BYTES;
        if self.reserve.is_none() && !self.volume.is_full() && can_spare {
            self.reserve = scratch_file(&self.dir, Caching::Buffered).ok();
            // Where space cannot be reserved, the empty file stays, and nothing is tried again.
            _ = self
                .reserve
                .as_ref()
                .map(|file| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES));
        }
    }

    fn follow_drill(&self) -> Option<Drill> {
        let path = self.drill_file.as_ref()?;
        let drill = parse_drill(&read_drill(path));
        if std::mem::replace(&mut self.volume.seen().drill, drill) != drill {
            tracing::warn!("the disk drill in {} is now {drill:?}", path.display());
        }
        self.volume.drilling.store(drill.is_some(), Relaxed);
        drill
    }

    fn follow_hold(&self) {
        let Some(path) = &self.hold_file else { return };
        let holds = word_of(&read_drill(path)) == "hold";
        if self.volume.holding_markers.swap(holds, Relaxed) != holds {
            tracing::warn!("the transaction drill in {} is now {}", path.display(), if holds { "on" } else { "off" });
        }
    }
}

fn read_drill(path: &Path) -> String {
    let is_small = fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() < 100);
    is_small.then(|| fs::read_to_string(path).ok()).flatten().unwrap_or_default()
}

fn word_of(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim().to_ascii_lowercase()
}

fn parse_drill(text: &str) -> Option<Drill> {
    match word_of(text).as_str() {
        "stall" => Some(Drill::Stall),
        "full" => Some(Drill::Full),
        "fail" => Some(Drill::Fail),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOOR: u64 = 200 << 20;

    #[test]
    fn it_is_full_from_below_the_floor_until_well_above_it() {
        let volume = Volume::default();
        let full_at = |free_mib: u64| !volume.observe(free_mib << 20, FLOOR) && volume.is_full();
        assert_eq!([200, 199, 249, 250, 200].map(full_at), [false, true, true, false, false]);
    }

    #[test]
    fn a_refusal_counts_although_the_filesystem_claims_to_have_room() {
        let volume = Volume::default();
        volume.note_refusal();
        assert!(volume.is_starved() && !volume.grant(1));
        assert!(volume.observe(9 * FLOOR, FLOOR) && volume.is_full());
        assert!(!volume.observe(9 * FLOOR, FLOOR) && !volume.is_full());
    }

    #[test]
    fn records_leave_the_last_of_the_space_to_the_quorum() {
        let volume = Volume::default();
        volume.observe(KEPT_BYTES + 100, FLOOR);
        assert_eq!([60, 60, 40, 1].map(|bytes| volume.grant(bytes)), [true, false, true, false]);
    }

    #[test]
    fn a_drill_is_read_as_people_save_it() {
        assert_eq!(["\u{feff}Stall\r\n", "full", ""].map(parse_drill), [Some(Drill::Stall), Some(Drill::Full), None]);
    }
}
