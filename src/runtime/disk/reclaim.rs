//! Frees the space of large files slowly, on a thread of its own.
//!
//! A filesystem frees all of a file at its last close. That blocks whoever closes it, which may be a shard, and delays
//! everyone's syncs. So a large file is opened before it loses its name, and shortened in steps once nobody else has
//! it open. The shared lock that each of our descriptors holds tells when that is. After a crash the kernel frees it.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

const MIN_BYTES: u64 = 1 << 20;
/// Files are cut at multiples of this. A cut inside a cached page would zero bytes that a socket has yet to send.
const STEP_BYTES: u64 = 16 << 20;
/// Beyond twice this many, files are freed at once.
const MAX_FILES: usize = 64;
const MIN_PAUSE: Duration = Duration::from_millis(1);
const IN_USE_PAUSE: Duration = Duration::from_millis(10);

static QUEUE: LazyLock<mpsc::SyncSender<fs::File>> = LazyLock::new(|| {
    let (queue, files) = mpsc::sync_channel(MAX_FILES);
    // Without the thread, sending fails and files are freed at once.
    let _ = thread::Builder::new().name("reclaim".to_owned()).spawn(move || reclaim(&files));
    queue
});

/// To be called for every descriptor, before it is used.
pub fn mark_in_use(file: &fs::File) {
    // Where there are no locks, the exclusive one fails too, and the file is never shortened.
    let _ = file.try_lock_shared();
}

/// Runs `unlink`, which takes the name `path` from the file that has it, if any does.
pub fn unlinking(path: &Path, unlink: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let large = fs::symlink_metadata(path).is_ok_and(|found| found.is_file() && found.len() >= MIN_BYTES);
    let held = large.then(|| fs::File::options().write(true).open(path).ok()).flatten();
    unlink()?;
    if let Some(file) = held {
        let _ = QUEUE.try_send(file);
    }
    Ok(())
}

fn reclaim(arriving: &mpsc::Receiver<fs::File>) {
    crate::runtime::process::make_thread_gentle();
    let mut files = VecDeque::new();
    while let Some(file) = files.pop_front().or_else(|| arriving.recv().ok()) {
        match file.try_lock() {
            // A full queue must not wait for slow readers.
            Err(fs::TryLockError::WouldBlock) if files.len() + 1 < MAX_FILES => {
                files.push_back(file);
                thread::sleep(IN_USE_PAUSE);
            }
            // If this fails, closing the file frees the rest.
            Ok(()) => drop(shorten(&file)),
            Err(_) => {}
        }
        files.extend(arriving.try_iter().take(MAX_FILES - files.len()));
    }
}

fn shorten(file: &fs::File) -> io::Result<()> {
    let found = file.metadata()?;
    // Another name may be someone's backup.
    let mut length = if found.nlink() == 0 { found.len() } else { 0 };
    while length > 0 {
        let started = Instant::now();
        length = (length - 1) / STEP_BYTES * STEP_BYTES;
        file.set_len(length)?;
        thread::sleep(started.elapsed().max(MIN_PAUSE));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_shortened_only_once_it_has_no_reader_and_no_other_name() {
        let dir = tempfile::tempdir().unwrap();
        let length = |file: &fs::File| file.metadata().unwrap().len();
        let wait_until_empty = |file: &fs::File| {
            let started = Instant::now();
            while length(file) > 0 {
                assert!(started.elapsed() < Duration::from_secs(60));
                thread::sleep(MIN_PAUSE);
            }
        };
        let [read, linked, unused] = ["read", "linked", "unused"].map(|name| {
            let path = dir.path().join(name);
            let file = fs::File::create(&path).unwrap();
            file.set_len(STEP_BYTES + 5).unwrap();
            match name {
                "read" => mark_in_use(&file),
                "linked" => fs::hard_link(&path, dir.path().join("backup")).unwrap(),
                _ => {}
            }
            unlinking(&path, || fs::remove_file(&path)).unwrap();
            file
        });
        wait_until_empty(&unused);
        assert_eq!([length(&read), length(&linked)], [STEP_BYTES + 5; 2]);
        read.unlock().unwrap();
        wait_until_empty(&read);
    }
}
