//! The files of a data directory: segments, indexes, summaries, the journal, checkpoints and the rest.
//!
//! An input's first byte picks a file of a directory that a crash left, and the rest takes its place. The directory is
//! then checked as `millrace log` does, recovered, read and written.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use millrace::config::TopicSettings;
use millrace::log::{self, Log, LogEvent, LogIdentity, Store, StoreSettings, offline};
use millrace::runtime::disk::{BLOCK_BYTES, Disk};
use millrace::runtime::{sleep, timeout};
use millrace_wire::batch::{self, BatchBuilder, Compression, Origin};
use millrace_wire::{Offset, PartitionId, Placement, ProducerEpoch, ProducerId, TopicId};

use super::Target;
use super::files::{self, Files, Image, reseal_small_file};

pub const TARGET: Target = Target { seeds, check };

const ROOT: &str = "/data";
const BLOCK: usize = BLOCK_BYTES as usize;
/// Of a journal's frame: its life, flags and length, which its checksum follows after the entries.
const FRAME_HEADER_BYTES: usize = 16;

static CRASHED: LazyLock<Image> = LazyLock::new(|| files::run(crashed_directory));

fn topic_settings() -> TopicSettings {
    TopicSettings { segment_bytes: 1024, index_interval_bytes: 100, segment_age: Duration::MAX, ..Default::default() }
}

async fn open(disk: Rc<dyn Disk>) -> io::Result<(Store, Vec<Log>)> {
    let logs = log::recover(&disk, Path::new(ROOT), 1, topic_settings()).await?.logs;
    let identities: Vec<_> = logs.iter().map(|log| log.identity.clone()).collect();
    let settings = StoreSettings { journal_file_bytes: 160 << 10, ..StoreSettings::new(1, 0) };
    let store = Store::open(disk, Path::new(ROOT), 0, settings, logs);
    let logs = identities.into_iter().map(|identity| store.log(identity, topic_settings())).collect();
    Ok((store, logs))
}

/// Waits for an event that is `wanted`.
async fn until(store: &Store, wanted: impl Fn(&LogEvent) -> bool) -> io::Result<()> {
    loop {
        for event in store.events().await {
            match event {
                LogEvent::Failed(error) => return Err(error),
                event if wanted(&event) => return Ok(()),
                _ => {}
            }
        }
    }
}

async fn append(store: &Store, log: &Log) -> io::Result<()> {
    let (mut builder, offset) = (BatchBuilder::new(), log.end_offset());
    builder.push(offset.0, Some(b"key"), Some(&[7; 60]), &[]);
    let (producer_id, producer_epoch) = (ProducerId(1), ProducerEpoch(0));
    let mut bytes =
        builder.finish(Compression::None, Origin { producer_id, producer_epoch, base_sequence: offset.0 as i32 });
    batch::stamp(&mut bytes, offset, if offset.0 % 8 == 0 { log.last_epoch().next() } else { log.last_epoch() });
    log.append(bytes.freeze());
    until(store, |_| log.durable_offset() == log.end_offset()).await
}

/// Sealed segments, a deleted one, an active one with a summary, and batches that only the journal has.
async fn crashed_directory() -> Image {
    let disk = Files::new(Image::new());
    let (store, _) = open(disk.clone()).await.unwrap();
    let partition = PartitionId { topic: TopicId(1), index: 0 };
    let log =
        store.log(LogIdentity { partition, topic: "t".into(), placement: Placement::default() }, topic_settings());
    for _ in 0..24 {
        append(&store, &log).await.unwrap();
    }
    log.set_high_watermark(log.end_offset());
    log.advance_start(Offset(8));
    while store.cleaning().deleted_bytes == 0 {
        sleep(Duration::from_millis(1)).await;
    }
    store.close().await.unwrap();

    let (store, logs) = open(disk.clone()).await.unwrap();
    for _ in 0..3 {
        append(&store, &logs[0]).await.unwrap();
        sleep(Duration::from_millis(10)).await;
    }
    disk.image()
}

fn paths() -> Vec<&'static PathBuf> {
    CRASHED.iter().filter(|(_, contents)| contents.is_some()).map(|(path, _)| path).collect()
}

fn is_journal(path: &Path) -> bool {
    path.parent().is_some_and(|dir| dir.ends_with("journal"))
}

/// Without the zeros that pad it, and for a journal those of each block, which mutation would only waste time on.
fn seeds() -> Vec<Vec<u8>> {
    let seed = |(number, path): (usize, &PathBuf)| {
        let contents = CRASHED[path].as_deref().unwrap();
        let mut seed = vec![number as u8];
        if is_journal(path) {
            seed.extend(contents.iter().take_while(|&&byte| byte != 0).chain(&[0]));
            let frames = contents.chunks(BLOCK).skip(1).filter_map(frame_at);
            seed.extend(frames.filter(|frame| frame.len() > FRAME_HEADER_BYTES).flatten());
        } else if path.extension().is_some_and(|extension| extension == "log") {
            seed.extend(batch::split(Bytes::copy_from_slice(contents)).flatten().flat_map(|(_, batch)| batch));
        } else {
            seed.extend(contents);
        }
        seed
    };
    paths().into_iter().enumerate().map(seed).collect()
}

/// Without its checksum, and cut short if `bytes` are.
fn frame_at(bytes: &[u8]) -> Option<&[u8]> {
    let length = u32::from_be_bytes(*bytes.get(..FRAME_HEADER_BYTES)?.last_chunk()?) as usize;
    Some(&bytes[..bytes.len().min(FRAME_HEADER_BYTES + length)])
}

fn journal(packed: &[u8]) -> Vec<u8> {
    let mut parts = packed.splitn(2, |&byte| byte == 0);
    let (mut file, mut rest) = (reseal_small_file(parts.next().unwrap_or_default()), parts.next().unwrap_or_default());
    while let Some(frame) = frame_at(rest) {
        file.resize(file.len().next_multiple_of(BLOCK), 0);
        file.extend([frame, &crc32fast::hash(frame).to_be_bytes()].concat());
        rest = &rest[frame.len()..];
    }
    file
}

/// An index's checksum is in its segment's summary.
fn vouch_for_index(image: &mut Image, path: &Path, field: &str, index: &[u8]) {
    let Some(Some(summary)) = image.get_mut(&path.with_extension("summary")) else { return };
    let mut lines: Vec<_> = str::from_utf8(summary).unwrap().split('\n').map(str::to_owned).collect();
    let mut json: serde_json::Value = serde_json::from_str(&lines[1]).unwrap();
    json[field] = serde_json::json!({ "length": index.len(), "checksum": crc32fast::hash(index) });
    lines[1] = json.to_string();
    *summary = reseal_small_file(lines.join("\n").as_bytes());
}

fn check(input: &[u8]) -> bool {
    let (Some((&number, bytes)), paths) = (input.split_first(), paths()) else { return false };
    let (path, mut image, mut bytes) = (paths[usize::from(number) % paths.len()], CRASHED.clone(), bytes.to_vec());
    match path.extension().and_then(|extension| extension.to_str()) {
        _ if is_journal(path) => bytes = journal(&bytes),
        Some("log") => super::batch::reseal(&mut bytes),
        Some("index") => vouch_for_index(&mut image, path, "index", &bytes),
        Some("timeindex") => vouch_for_index(&mut image, path, "time_index", &bytes),
        _ => bytes = reseal_small_file(&bytes),
    }
    image.insert(path.clone(), Some(bytes));
    inspect_offline(&image, path);
    files::run(async || {
        let outcome = timeout(Duration::from_secs(15), serve(Files::new(image))).await;
        outcome.expect("the store hangs").unwrap_or(false)
    })
}

/// It reads real files, so it is given only the segment that changed.
fn inspect_offline(image: &Image, changed: &Path) {
    if changed.extension().is_none() {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    for (path, contents) in image.iter().filter(|(path, _)| path.file_stem() == changed.file_stem()) {
        fs::write(dir.path().join(path.file_name().unwrap()), contents.as_ref().unwrap()).unwrap();
    }
    for mut run in offline::find(dir.path()).unwrap() {
        for file in run.files.clone() {
            let visit = |found: offline::Found| {
                assert_eq!(found.records().count(), found.header.record_count as usize);
                Ok(())
            };
            run.check(&file, visit).unwrap();
        }
    }
}

/// Whether the log was found whole. Whatever was found, what is then appended must survive a restart.
async fn serve(disk: Rc<Files>) -> io::Result<bool> {
    let (store, logs) = open(disk.clone()).await?;
    let Some(log) = logs.first() else { return Ok(false) };
    let (mut from, end) = (log.start_offset(), log.end_offset());
    while from < end {
        log.offset_for_time(from.0, end).await?;
        log.read(from, end, 300, true).await?;
        let next = log.read_into_memory(from, 300).await?.next_offset;
        if next <= from {
            return Ok(false);
        }
        from = next;
    }
    log.truncate(end + -5);
    until(&store, |event| matches!(event, LogEvent::Truncated(_))).await?;
    append(&store, log).await?;
    store.close().await?;
    let (_store, reopened) = open(disk).await.expect("a directory that was closed can be opened");
    assert_eq!(reopened[0].end_offset(), log.end_offset());
    Ok(end == Offset(27))
}
