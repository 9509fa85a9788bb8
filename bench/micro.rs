//! Times the steps of a record's path, each alone: `cargo bench --bench micro -- [WORD]... [--seconds N]`.

use std::hint::black_box;
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use clap::Parser;
use millrace::config::{Durability, TopicSettings};
use millrace::log::{self, Log, LogEvent, LogIdentity, Store, StoreSettings};
use millrace::runtime::disk::{self, Caching};
use millrace::runtime::framed::FrameWriter;
use millrace::runtime::{block_on, net};
use millrace_wire::batch::{self, BatchBuilder, Compression, Origin, Rules};
use millrace_wire::{LeaderEpoch, Offset, PartitionId, Placement, TopicId};

const SAMPLES: usize = 5;
const CACHE_BYTES: usize = 128 << 20;
/// Of the log that the fetches read.
const FETCHED_BYTES: usize = 32 << 20;

#[derive(Parser)]
struct Options {
    /// Run only the cases whose names hold all of these
    words: Vec<String>,

    /// For each case
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,

    /// A directory on the disk to be measured
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    dir: PathBuf,

    /// Cargo passes it
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

impl Options {
    fn wants(&self, name: &str) -> bool {
        self.words.iter().all(|word| name.contains(word))
    }

    /// Prints the median and the range of the samples. `step` returns how many bytes it dealt with.
    async fn time(&self, name: &str, mut step: impl AsyncFnMut() -> Result<usize>) -> Result<()> {
        let length = Duration::try_from_secs_f64(self.seconds / SAMPLES as f64).context("--seconds is wrong")?;
        let (mut samples, mut all_bytes, mut burst, cpu_before) = (Vec::new(), 0, 1, cpu_seconds()?);
        for _ in 0..SAMPLES {
            let (began, mut steps, mut bytes) = (Instant::now(), 0, 0);
            while steps == 0 || began.elapsed() < length {
                // Reading the clock takes as long as the shortest steps do.
                let burst_began = Instant::now();
                for _ in 0..burst {
                    bytes += step().await?;
                }
                steps += burst;
                burst *= if burst_began.elapsed() < Duration::from_micros(100) { 2 } else { 1 };
            }
            let micros = began.elapsed().as_secs_f64() * 1e6;
            samples.push((micros / f64::from(steps), bytes as f64 / micros));
            all_bytes += bytes;
        }
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        let ((micros, rate), (least, _), (most, _)) = (samples[SAMPLES / 2], samples[0], samples[SAMPLES - 1]);
        let cpu = (cpu_seconds()? - cpu_before) * 1e9 / all_bytes as f64;
        println!("| {name} | {micros:.2} ({least:.2} to {most:.2}) | {rate:.0} | {cpu:.2} |");
        Ok(())
    }
}

/// Of the whole process, with the kernel's io_uring workers.
fn cpu_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let times = stat.rsplit_once(')').context("/proc/self/stat is odd")?.1.split_whitespace().skip(11).take(2);
    Ok(times.map(str::parse::<f64>).sum::<Result<f64, _>>()? / rustix::param::clock_ticks_per_second() as f64)
}

/// Values are digits, which compress to about half.
fn make_batch(records: usize, value_bytes: usize, compression: Compression) -> BytesMut {
    let (mut builder, mut random) = (BatchBuilder::new(), fastrand::Rng::with_seed(0));
    for _ in 0..records {
        let value: Vec<_> = (0..value_bytes).map(|_| random.u8(b'0'..=b'9')).collect();
        builder.push(log::now_ms(), None, Some(&value), &[]);
    }
    builder.finish(compression, Origin::NONE)
}

async fn validation(options: &Options) -> Result<()> {
    let plain = [(1, 1024), (500, 1024), (5000, 100)].map(|(records, size)| (records, size, Compression::None));
    let codecs = [Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
    for (records, size, compression) in plain.into_iter().chain(codecs.map(|codec| (1000, 100, codec))) {
        let name = format!("validate {records} x {size} B, {compression:?}").to_lowercase();
        if options.wants(&name) {
            let mut batch = make_batch(records, size, compression);
            let step = async || {
                black_box(batch::validate(black_box(&mut batch), Rules::default())?);
                Ok(records * size)
            };
            options.time(&name, step).await?;
        }
    }
    Ok(())
}

/// One shard's storage, in a directory of its own.
struct Storage {
    store: Store,
    logs: Vec<Log>,
    _dir: tempfile::TempDir,
}

impl Storage {
    async fn open(options: &Options, partitions: i32, durability: Durability, cache_bytes: usize) -> Result<Self> {
        let dir =
            tempfile::tempdir_in(&options.dir).with_context(|| format!("cannot use {}", options.dir.display()))?;
        let (disk, topic) = (disk::open(Caching::Direct)?, TopicSettings { durability, ..TopicSettings::default() });
        let recovered = log::recover(&disk, dir.path(), 1, topic).await?;
        let store = Store::open(disk, dir.path(), 0, StoreSettings::new(1, cache_bytes), recovered.logs);
        let identity = |index| LogIdentity {
            partition: PartitionId { topic: TopicId(1), index },
            topic: "micro".to_owned(),
            placement: Placement { count: index as u64, brokers: 1 },
        };
        let logs = (0..partitions).map(|index| store.log(identity(index), topic)).collect();
        Ok(Self { store, logs, _dir: dir })
    }

    /// Appends a copy to every log, as a socket would deliver it, and waits until all are stored.
    async fn round(&self, batch: &BytesMut) -> Result<usize> {
        for log in &self.logs {
            let mut copy = batch.clone();
            batch::stamp(&mut copy, log.end_offset(), LeaderEpoch(0));
            log.append(copy.freeze());
        }
        for log in &self.logs {
            while log.durable_offset() < log.end_offset() {
                for event in self.store.events().await {
                    if let LogEvent::Failed(error) = event {
                        bail!("a write failed: {error}");
                    }
                }
            }
            log.set_high_watermark(log.end_offset());
        }
        Ok(batch.len() * self.logs.len())
    }
}

async fn appends(options: &Options) -> Result<()> {
    for durability in [Durability::Written, Durability::Fsync] {
        for (partitions, records) in [(1, 1), (8, 16), (8, 500), (1000, 1)] {
            let name = format!("append {records} KiB to each of {partitions}, {durability:?}").to_lowercase();
            if options.wants(&name) {
                let storage = Storage::open(options, partitions, durability, CACHE_BYTES).await?;
                let batch = make_batch(records, 1024, Compression::None);
                // The first makes the files.
                storage.round(&batch).await?;
                options.time(&name, async || storage.round(&batch).await).await?;
                storage.store.close().await?;
            }
        }
    }
    Ok(())
}

/// Each reads the log and sends that to a socket, which another thread empties. The page cache stays warm.
async fn fetches(options: &Options) -> Result<()> {
    for (source, cache_bytes) in [("the tail cache", CACHE_BYTES), ("files", 0)] {
        for kib in [16, 1024] {
            let name = format!("fetch {kib} kib from {source}");
            if !options.wants(&name) {
                continue;
            }
            let storage = Storage::open(options, 1, Durability::Written, cache_bytes).await?;
            let (log, batch) = (&storage.logs[0], make_batch(15, 1024, Compression::None));
            for _ in 0..FETCHED_BYTES / batch.len() {
                storage.round(&batch).await?;
            }
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let mut writer = FrameWriter::new(net::connect(&listener.local_addr()?.to_string().parse()?).await?);
            let mut reader = io::BufReader::with_capacity(1 << 20, listener.accept()?.0);
            thread::spawn(move || io::copy(&mut reader, &mut io::sink()));
            let (mut from, mut cached, mut all) = (Offset(0), 0, 0);
            let step = async || {
                let read = log.read(from, log.end_offset(), kib << 10, true).await?;
                from = if read.next_offset < log.end_offset() { read.next_offset } else { Offset(0) };
                read.chunks.into_iter().for_each(|chunk| writer.queue_chunk(chunk));
                cached += writer.flush().await?.cache;
                all += read.bytes as u64;
                Ok(read.bytes)
            };
            options.time(&name, step).await?;
            ensure!((cached > all / 2) == (cache_bytes > 0), "{cached} of {all} bytes came from the tail cache");
            storage.store.close().await?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    println!("| Case | µs for each | MB/s | CPU-s per GB |\n|---|---|---|---|");
    block_on(async {
        validation(&options).await?;
        appends(&options).await?;
        fetches(&options).await
    })?
}
