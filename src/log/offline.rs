//! Reads and checks segment files without a broker. It changes nothing, and needs no io_uring.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use millrace_wire::batch::{self, BatchError, BatchHeader, HEADER_BYTES, Record, Records, Visibility};
use millrace_wire::client::AbortedTransaction;
use millrace_wire::{LeaderEpoch, Offset};

use super::Producers;
use super::bounds::{self, Bounds};
use super::layout::*;
use super::segment::{Digest, SUMMARY_FILE, Summary};
use crate::runtime::disk::SmallFile;

/// Of one segment. Its scan ends there, since what follows is then most likely not batches at all.
const MAX_FAULTS: usize = 20;
/// More than `message.max.bytes` can be set to.
const MAX_BATCH_BYTES: usize = 128 << 20;
const MAX_SMALL_FILE_BYTES: u64 = 64 << 20;

/// A batch whose checksum and records are sound.
pub struct Found {
    pub position: u64,
    pub header: BatchHeader,
    pub bytes: Bytes,
}

impl Found {
    pub fn records(&self) -> impl Iterator<Item = Record> + use<> {
        Records::new(&self.bytes).into_iter().flatten().flatten()
    }
}

/// What one segment holds.
#[derive(Debug, Default, serde::Serialize)]
pub struct Report {
    pub batches: u64,
    pub records: u64,
    /// Of its batches, without the space that was reserved after them.
    pub bytes: u64,
    pub first_offset: Option<Offset>,
    pub last_offset: Option<Offset>,
    pub faults: Vec<String>,
}

/// Segments that follow one another, and what is known of them so far.
#[derive(Clone)]
pub struct Run {
    pub files: Vec<PathBuf>,
    /// Below this, compaction may have left gaps.
    gaps_to: Offset,
    /// Where the next batch should begin, unless a fault has made that unknown.
    next: Option<Offset>,
    epoch: LeaderEpoch,
}

/// `path` is a segment's file, a replica's directory or a data directory.
pub fn find(path: &Path) -> io::Result<Vec<Run>> {
    if fs::metadata(path)?.is_file() {
        let file = match segment_name_of(path) {
            Some((_, extension)) if SEGMENT_FILES.contains(&extension) => path.with_extension(LOG),
            _ => path.to_owned(),
        };
        return Ok(vec![Run::new(path.parent().unwrap_or(path), vec![file], None)]);
    }
    let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let names = names.collect::<io::Result<BTreeSet<_>>>()?;
    let bases = |kinds: &'static [&str]| {
        let parsed = names.iter().filter_map(|name| parse_segment_name(name));
        parsed.filter(|(_, extension)| kinds.contains(extension)).map(|(base, _)| base)
    };
    // Files before the origin are what an interrupted deletion left.
    let origin = bases(&[ORIGIN]).max().unwrap_or_default();
    let mut files: Vec<_> =
        bases(&[LOG, SUMMARY]).filter(|&base| base >= origin).map(|base| segment_file(path, base, LOG)).collect();
    files.dedup();
    if !files.is_empty() {
        return Ok(vec![Run::new(path, files, names.contains(REPLICA).then_some(origin))]);
    }
    let mut runs = Vec::new();
    for name in names.iter().filter(|name| is_replica_dir(name)) {
        if fs::symlink_metadata(path.join(name))?.is_dir() {
            runs.extend(find(&path.join(name))?);
        }
    }
    Ok(runs)
}

impl Run {
    fn new(dir: &Path, files: Vec<PathBuf>, next: Option<Offset>) -> Self {
        let bounds = read_small_file(bounds::FORMAT, &dir.join(BOUNDS));
        let gaps_to = match bounds.map(|body| body.map(|body| serde_json::from_slice::<Bounds>(&body))) {
            Ok(Some(Ok(bounds))) => bounds.gaps_to,
            Ok(None) if dir.join(REPLICA).exists() => Offset(0),
            // Nothing says whether these files were compacted.
            _ => Offset(i64::MAX),
        };
        Self { files, gaps_to, next, epoch: LeaderEpoch::NONE }
    }

    /// Reads all its files, to hide from a second reading the transactions that they do not show to be committed.
    pub fn only_committed(mut self) -> io::Result<Visibility> {
        let (mut producers, mut hidden) = (Producers::default(), Vec::new());
        for file in std::mem::take(&mut self.files) {
            self.check(&file, |Found { header, bytes, .. }| {
                hidden.extend(producers.record(&header, &bytes, 0).map(|abort| (abort.producer, abort.first)));
                Ok(())
            })?;
        }
        hidden.extend(producers.iter().filter_map(|(producer, entry)| Some((producer, entry.open?))));
        let listed = |(producer_id, first_offset)| AbortedTransaction { producer_id, first_offset };
        Ok(Visibility::new(hidden.into_iter().map(listed).collect()))
    }

    /// Checks the next of its files, and shows `visit` each sound batch. The only errors are `visit`'s own.
    pub fn check(&mut self, file: &Path, mut visit: impl FnMut(Found) -> io::Result<()>) -> io::Result<Report> {
        let mut report = Report::default();
        if let Some((base, _)) = segment_name_of(file) {
            if let Some(next) = self.next.filter(|&next| base < next || base > next && base > self.gaps_to) {
                report.faults.push(format!("it starts at offset {base}, but the log before it ends at {next}"));
            }
            self.next = Some(base);
        }
        match File::open(file) {
            Ok(opened) => self.scan(BufReader::with_capacity(1 << 20, opened), &mut report, &mut visit)?,
            Err(error) => report.faults.push(format!("it cannot be opened: {error}")),
        }
        if let Err(error) = check_summary(file, &mut report) {
            report.faults.push(error.to_string());
        }
        if !report.faults.is_empty() {
            self.next = None;
        }
        Ok(report)
    }

    fn scan(
        &mut self,
        mut input: impl BufRead,
        report: &mut Report,
        mut visit: impl FnMut(Found) -> io::Result<()>,
    ) -> io::Result<()> {
        while report.faults.len() < MAX_FAULTS {
            let position = report.bytes;
            let (header, bytes) = match read_batch(&mut input) {
                Ok(Some(batch)) => batch,
                Ok(None) => break,
                Err(error) => {
                    report.faults.push(format!("at byte {position}: {error}, so the rest cannot be read"));
                    break;
                }
            };
            report.bytes += header.size as u64;
            let fault =
                |what: &dyn std::fmt::Display| format!("at byte {position}, offset {}: {what}", header.base_offset);
            if let Err(error) = check_contents(&header, &bytes) {
                report.faults.push(fault(&error));
                self.next = None;
                continue;
            }
            report.faults.extend(self.follow(&header, position).map(|what| fault(&what)));
            report.batches += 1;
            report.records += header.record_count as u64;
            report.first_offset.get_or_insert(header.base_offset);
            report.last_offset = Some(header.last_offset());
            visit(Found { position, header, bytes })?;
        }
        Ok(())
    }

    /// The checksum covers neither offset nor epoch, so only their order can show damage to them.
    fn follow(&mut self, header: &BatchHeader, position: u64) -> Option<String> {
        let (base, epoch) = (header.base_offset, std::mem::replace(&mut self.epoch, header.leader_epoch));
        let fits = |next| {
            // A follower whose log starts inside a batch is given all of that batch.
            let straddles = position == 0 && base < next && header.last_offset() >= next;
            base == next || straddles || base > next && base < self.gaps_to
        };
        match self.next.replace(header.next_offset()) {
            Some(next) if !fits(next) => {
                self.next = None;
                Some(format!("the batch should begin at offset {next}"))
            }
            _ if header.leader_epoch < epoch => Some(format!("leader epoch {} follows {epoch}", header.leader_epoch)),
            _ => None,
        }
    }
}

fn segment_name_of(file: &Path) -> Option<(Offset, &str)> {
    parse_segment_name(file.file_name()?.to_str()?)
}

/// None at the end of the file, or of all but the zeros of its reserved space.
fn read_batch(input: &mut impl BufRead) -> io::Result<Option<(BatchHeader, Bytes)>> {
    let mut bytes = Vec::new();
    input.take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    if bytes.iter().all(|&byte| byte == 0) {
        while let chunk @ [_, ..] = input.fill_buf()? {
            if chunk.iter().fold(0, |any, byte| any | byte) != 0 {
                return Err(io::Error::other("zeros stand where a batch should be"));
            }
            let length = chunk.len();
            input.consume(length);
        }
        return Ok(None);
    }
    let size = BatchHeader::parse(&bytes).map_err(io::Error::other)?.size;
    if size > MAX_BATCH_BYTES {
        return Err(io::Error::other(format!("a record batch claims to have {size} bytes")));
    }
    input.take((size - HEADER_BYTES) as u64).read_to_end(&mut bytes)?;
    Ok(Some((BatchHeader::parse_whole(&bytes).map_err(io::Error::other)?, bytes.into())))
}

fn check_contents(header: &BatchHeader, bytes: &Bytes) -> Result<(), BatchError> {
    batch::verify(bytes)?;
    if !(0..i64::MAX / 2).contains(&header.base_offset.0) {
        return Err(BatchError::Invalid("no log has such an offset"));
    }
    let mut next = header.base_offset;
    for record in Records::new(bytes)? {
        let offset = record?.offset;
        if !(next..header.next_offset()).contains(&offset) {
            return Err(BatchError::Invalid("its records' offsets are out of order"));
        }
        next = offset.next();
    }
    Ok(())
}

/// A summary shows batches that are missing from the end, and has the checksums of the indexes.
fn check_summary(file: &Path, report: &mut Report) -> io::Result<()> {
    let Some(body) = read_small_file(SUMMARY_FILE, &file.with_extension(SUMMARY))? else { return Ok(()) };
    let summary: Summary = serde_json::from_slice(body.split(|&byte| byte == b'\n').next().unwrap_or_default())?;
    if summary.extent.length > report.bytes {
        let (length, next) = (summary.extent.length, summary.extent.next_offset);
        report.faults.push(format!(
            "its batches end at byte {}, but it once held {length} bytes, up to offset {next}",
            report.bytes
        ));
    }
    let aborts = (summary.txn_index.length > 0).then_some((TXN_INDEX, summary.txn_index));
    for (extension, digest) in [(INDEX, summary.index), (TIME_INDEX, summary.time_index)].into_iter().chain(aborts) {
        if read_start(&file.with_extension(extension), digest.length as u64)?.as_deref().map(Digest::of) != Some(digest)
        {
            report.faults.push(format!("its .{extension} is damaged or missing, and the broker will rebuild it"));
        }
    }
    Ok(())
}

fn read_small_file(format: SmallFile, path: &Path) -> io::Result<Option<Vec<u8>>> {
    read_start(path, MAX_SMALL_FILE_BYTES)?.map(|contents| Ok(format.decode(path, &contents)?.to_vec())).transpose()
}

/// None if the file is missing.
fn read_start(path: &Path, most_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    let mut contents = Vec::new();
    match File::open(path).and_then(|file| file.take(most_bytes).read_to_end(&mut contents)) {
        Ok(_) => Ok(Some(contents)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))),
    }
}
