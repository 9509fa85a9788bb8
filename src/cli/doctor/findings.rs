//! What a survey of the host means for a broker.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_loadgen::units::{millis, show_bytes};
use serde::Serialize;

use crate::runtime::probe::{MOVE_DATA, RAISE_MEMLOCK, Unfit};
use crate::runtime::survey::{Disk, Settings, Survey};

const MIB: u64 = 1 << 20;
const MEMLOCK_BYTES: u64 = 8 * MIB;
const DESCRIPTORS: u64 = 65_536;
/// A few segments of the default size.
const FREE_BYTES: u64 = 5_000_000_000;
const SYNC_P99: Duration = Duration::from_millis(10);
/// What a link of 1 Gbit/s can deliver.
const DISK_BYTES_PER_S: f64 = 125e6;
/// Fills a link of 25 Gbit/s over a round trip of about 1 ms.
const SOCKET_BUFFER_BYTES: u64 = 4 * MIB;
/// A shard takes a pipe of 1 MiB for each reader that it is serving from the disk.
const PIPES_PER_CORE: u64 = 8;
/// With fewer, one core can take all of the network's interrupts.
const CORES_TO_SPREAD_INTERRUPTS: usize = 4;
const SWAPPINESS: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// The host does not tell.
    Unknown,
    /// A broker runs, but worse than it could.
    Warn,
    /// A broker does not start.
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub found: String,
    /// Every warning and failure has one.
    pub fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, found: impl Into<String>) -> Self {
        Self { check, status: Status::Ok, found: found.into(), fix: None }
    }

    fn unknown(check: &'static str, found: &str) -> Self {
        Self { status: Status::Unknown, ..Self::ok(check, found) }
    }

    fn of<T>(check: &'static str, probed: &Result<T, Unfit>, judge: impl FnOnce(&T) -> Self) -> Self {
        probed.as_ref().map_or_else(|unfit| Self::failed(check, unfit), judge)
    }

    fn failed(check: &'static str, Unfit { cause, fix }: &Unfit) -> Self {
        Self { check, status: Status::Fail, found: cause.clone(), fix: Some(fix.clone()) }
    }

    /// The first warning stands.
    fn warn_if(self, applies: bool, harm: &str, fix: &str) -> Self {
        if !applies || self.status == Status::Warn {
            return self;
        }
        Self { status: Status::Warn, found: format!("{}: {harm}", self.found), fix: Some(fix.to_owned()), ..self }
    }
}

pub fn judge(survey: &Survey) -> Vec<Finding> {
    let Survey { settings, .. } = survey;
    let seccomp = if survey.has_seccomp_filter { "the seccomp filter allows it" } else { "there is no seccomp filter" };
    let mut findings = vec![
        Finding::of("kernel", &survey.kernel, |release| Finding::ok("kernel", format!("Linux {release}"))),
        Finding::of("io_uring", &survey.io_uring, |()| Finding::ok("io_uring", format!("it works, and {seccomp}"))),
        Finding::of("memlock", &survey.memlock_bytes, |limit| memlock(*limit)),
        descriptors(survey.descriptors),
    ];
    for disk in &survey.disks {
        match disk {
            Ok(disk) => findings.extend([filesystem(disk), direct_io(disk)].into_iter().chain(speed(disk))),
            Err(unfit) => findings.push(Finding::failed("filesystem", unfit)),
        }
    }
    findings.push(governor(settings));
    findings.extend(interrupts(survey));
    findings.extend([socket_buffers(settings), pipes(survey), swap(settings)]);
    findings
}

fn memlock(limit: Option<u64>) -> Finding {
    let found = limit.map_or("no limit".to_owned(), |bytes| format!("a limit of {} KiB", bytes >> 10));
    let is_low = limit.is_some_and(|bytes| bytes < MEMLOCK_BYTES);
    Finding::ok("memlock", found).warn_if(is_low, "the rings of many shards may not fit", RAISE_MEMLOCK)
}

fn descriptors(limit: Option<u64>) -> Finding {
    Finding::ok("descriptors", limit.map_or("no limit".to_owned(), |count| format!("a hard limit of {count}"))).warn_if(
        limit.is_some_and(|count| count < DESCRIPTORS),
        "connections and open segments share them",
        "set `LimitNOFILE=1048576` in the systemd unit, `nofile` in /etc/security/limits.d, or \
         `docker run --ulimit nofile=1048576`",
    )
}

fn filesystem(disk: &Disk) -> Finding {
    let found = format!("{} is on {}, with {} free", disk.path.display(), disk.filesystem, show_bytes(disk.free_bytes));
    Finding::ok("filesystem", found)
        .warn_if(disk.lacks.preallocation, "it has no fallocate, so appends are slower", MOVE_DATA)
        .warn_if(!matches!(disk.filesystem, "ext4" | "XFS"), "the log is designed for ext4 and XFS", MOVE_DATA)
        .warn_if(disk.free_bytes < FREE_BYTES, "that is little room for a log", "free some space, or use a larger disk")
}

fn direct_io(disk: &Disk) -> Finding {
    match &disk.lacks.direct_io {
        None => Finding::ok("O_DIRECT", "writes bypass the page cache"),
        Some(cause) => Finding::ok("O_DIRECT", "writes would be buffered").warn_if(true, cause, MOVE_DATA),
    }
}

fn speed(disk: &Disk) -> [Finding; 2] {
    let Some(speed) = disk.speed else {
        return ["sync latency", "bandwidth"].map(|check| Finding::unknown(check, "the disk is too full to measure"));
    };
    let (median, p99) = (millis(speed.sync_median), millis(speed.sync_p99));
    [
        Finding::ok("sync latency", format!("p50 {median:.2} ms, p99 {p99:.2} ms for 4 KiB")).warn_if(
            speed.sync_p99 > SYNC_P99,
            "every acknowledgement waits for a sync",
            "use an idle SSD with power-loss protection, or set durability=written for topics that may lose \
             records if all of their replicas lose power together",
        ),
        Finding::ok("bandwidth", format!("{:.0} MB/s of synced 4 MiB writes", speed.bytes_per_s / 1e6)).warn_if(
            speed.bytes_per_s < DISK_BYTES_PER_S,
            "the disk is slower than a gigabit network",
            "use a faster disk or stripe several; on a cloud volume, provision more throughput",
        ),
    ]
}

fn governor(Settings { governors, .. }: &Settings) -> Finding {
    if governors.is_empty() {
        return Finding::unknown("CPU governor", "no frequency scaling is visible, as in most virtual machines");
    }
    Finding::ok("CPU governor", Vec::from_iter(governors.iter().cloned()).join(", ")).warn_if(
        governors.iter().any(|governor| governor != "performance"),
        "a core that was idle starts slowly",
        "run `cpupower frequency-set -g performance`, or tuning/apply",
    )
}

fn interrupts(Survey { settings, cores, .. }: &Survey) -> Vec<Finding> {
    if settings.interrupts.is_empty() {
        return vec![Finding::unknown("interrupts", "no network card's are visible")];
    }
    let card = |(card, interrupts): (&String, &Vec<String>)| {
        let places = Vec::from_iter(BTreeSet::from_iter(interrupts.iter().map(String::as_str)));
        let is_one_cpu = matches!(places[..], [place] if place.parse::<usize>().is_ok());
        let found = match is_one_cpu {
            true => format!("{card} has {}, all on CPU {}", interrupts.len(), places[0]),
            false => format!("{card} has {}, on more than one CPU", interrupts.len()),
        };
        Finding::ok("interrupts", found).warn_if(
            is_one_cpu && *cores >= CORES_TO_SPREAD_INTERRUPTS,
            "a shard on that core falls behind the others",
            &format!(
                "give the card more queues (`ethtool -L {card} combined {cores}`) and run irqbalance, or leave that \
                 CPU out of the broker's `cpus`"
            ),
        )
    };
    settings.interrupts.iter().map(card).collect()
}

fn socket_buffers(settings: &Settings) -> Finding {
    let (Some(receive), Some(send)) = (settings.receive_buffer_bytes, settings.send_buffer_bytes) else {
        return Finding::unknown("socket buffers", "net.ipv4.tcp_rmem and tcp_wmem are not visible");
    };
    Finding::ok("socket buffers", format!("up to {} KiB to receive and {} KiB to send", receive >> 10, send >> 10))
        .warn_if(
            receive.min(send) < SOCKET_BUFFER_BYTES,
            "a connection carries at most one buffer for each round trip",
            "run `sysctl -w net.ipv4.tcp_rmem='4096 131072 33554432' net.ipv4.tcp_wmem='4096 16384 33554432'`, \
             or `tuning/apply throughput`",
        )
}

fn pipes(Survey { settings, cores, page_bytes, .. }: &Survey) -> Finding {
    let (Some(largest), Some(pages)) = (settings.pipe_max_bytes, settings.pipe_user_pages) else {
        return Finding::unknown("pipes", "fs.pipe-max-size and pipe-user-pages-soft are not visible");
    };
    let total_mib = (pages > 0).then(|| pages.saturating_mul(*page_bytes) / MIB);
    let total = total_mib.map_or("no limit".to_owned(), |mib| format!("{mib} MiB"));
    Finding::ok("pipes", format!("up to {} KiB each, and {total} for each user", largest >> 10)).warn_if(
        largest < MIB || total_mib.is_some_and(|mib| mib < PIPES_PER_CORE * *cores as u64),
        "reads from the disk are spliced in small pieces",
        "run `sysctl -w fs.pipe-max-size=1048576 fs.pipe-user-pages-soft=262144`, or tuning/apply",
    )
}

fn swap(settings: &Settings) -> Finding {
    match (settings.has_swap, settings.swappiness) {
        (false, _) => Finding::ok("swap", "there is none"),
        (true, None) => Finding::unknown("swap", "it is on, and vm.swappiness is not visible"),
        (true, Some(swappiness)) => Finding::ok("swap", format!("it is on, with vm.swappiness={swappiness}")).warn_if(
            swappiness > SWAPPINESS,
            "a page that was swapped out stalls a whole shard",
            "run `sysctl -w vm.swappiness=1`, or tuning/apply",
        ),
    }
}
