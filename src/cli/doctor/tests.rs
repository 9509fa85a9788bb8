use std::time::Duration;

use super::findings::{Status, judge};
use crate::runtime::probe::{Lacks, Unfit};
use crate::runtime::survey::{Disk, Settings, Speed, Survey};

fn healthy() -> Survey {
    let sync = Duration::from_micros(100);
    let speed = Some(Speed { sync_median: sync, sync_p99: sync, bytes_per_s: 2e9 });
    let disk = Disk { path: "/data".into(), filesystem: "XFS", free_bytes: 1 << 40, lacks: Lacks::default(), speed };
    Survey {
        kernel: Ok("6.8.0".into()),
        memlock_bytes: Ok(Some(8 << 20)),
        descriptors: Some(524_288),
        io_uring: Ok(()),
        has_seccomp_filter: false,
        cores: 8,
        page_bytes: 4096,
        disks: vec![Ok(disk)],
        settings: Settings {
            governors: ["performance".into()].into(),
            interrupts: [("eth0".into(), vec!["0".into(), "1".into()])].into(),
            receive_buffer_bytes: Some(6 << 20),
            send_buffer_bytes: Some(4 << 20),
            pipe_max_bytes: Some(1 << 20),
            pipe_user_pages: Some(16_384),
            has_swap: false,
            swappiness: Some(60),
        },
    }
}

fn disk(survey: &mut Survey) -> &mut Disk {
    survey.disks[0].as_mut().unwrap()
}

fn unfit<T>() -> Result<T, Unfit> {
    Err(Unfit { cause: "it is broken".into(), fix: "mend it".into() })
}

/// The findings that are not fine, after `change`.
fn remarks(change: impl FnOnce(&mut Survey)) -> Vec<(&'static str, Status, String)> {
    let mut survey = healthy();
    change(&mut survey);
    let findings = judge(&survey).into_iter().filter(|finding| finding.status != Status::Ok);
    findings.map(|finding| (finding.check, finding.status, finding.fix.unwrap_or_default())).collect()
}

#[test]
fn each_flaw_gives_one_finding_with_its_fix() {
    type Change = fn(&mut Survey);
    let flaws: &[(Change, &str, Status, &str)] = &[
        (|it| it.kernel = unfit(), "kernel", Status::Fail, "mend it"),
        (|it| it.io_uring = unfit(), "io_uring", Status::Fail, "mend it"),
        (|it| it.memlock_bytes = unfit(), "memlock", Status::Fail, "mend it"),
        (|it| it.disks.push(unfit()), "filesystem", Status::Fail, "mend it"),
        (|it| it.memlock_bytes = Ok(Some(1 << 20)), "memlock", Status::Warn, "LimitMEMLOCK"),
        (|it| it.descriptors = Some(4096), "descriptors", Status::Warn, "LimitNOFILE"),
        (|it| disk(it).filesystem = "NFS", "filesystem", Status::Warn, "ext4 or XFS"),
        (|it| disk(it).lacks.preallocation = true, "filesystem", Status::Warn, "ext4 or XFS"),
        (|it| disk(it).free_bytes = 2 << 30, "filesystem", Status::Warn, "free some space"),
        (|it| disk(it).lacks.direct_io = Some("no".into()), "O_DIRECT", Status::Warn, "ext4 or XFS"),
        (|it| disk(it).speed.as_mut().unwrap().sync_p99 *= 200, "sync latency", Status::Warn, "SSD"),
        (|it| disk(it).speed.as_mut().unwrap().bytes_per_s = 5e7, "bandwidth", Status::Warn, "faster disk"),
        (|it| it.settings.governors.extend(["powersave".into()]), "CPU governor", Status::Warn, "cpupower"),
        (|it| it.settings.interrupts.extend([("e1".into(), vec!["3".into(); 4])]), "interrupts", Status::Warn, "-L e1"),
        (|it| it.settings.send_buffer_bytes = Some(1 << 20), "socket buffers", Status::Warn, "tcp_wmem"),
        (|it| it.settings.pipe_max_bytes = Some(1 << 16), "pipes", Status::Warn, "pipe-max-size"),
        (|it| it.cores = 64, "pipes", Status::Warn, "pipe-user-pages-soft"),
        (|it| it.settings.has_swap = true, "swap", Status::Warn, "swappiness=1"),
    ];
    for (change, check, status, fix) in flaws {
        let remarks = remarks(change);
        assert!(matches!(&remarks[..], [it] if (it.0, it.1) == (check, *status) && it.2.contains(fix)), "{remarks:?}");
    }
}

#[test]
fn what_does_no_harm_draws_no_warning() {
    let remarks = remarks(|it| {
        (it.memlock_bytes, it.descriptors, it.has_seccomp_filter, it.cores) = (Ok(None), None, true, 2);
        (it.settings.has_swap, it.settings.swappiness, it.settings.pipe_user_pages) = (true, Some(1), Some(0));
        it.settings.interrupts = [("eth0".into(), vec!["0".into(); 3])].into();
    });
    assert_eq!(remarks, []);
}

#[test]
fn what_cannot_be_seen_is_neither_fine_nor_a_flaw() {
    let remarks = remarks(|it| (it.settings, disk(it).speed) = (Settings::default(), None));
    let checks = ["sync latency", "bandwidth", "CPU governor", "interrupts", "socket buffers", "pipes"];
    assert_eq!(remarks, checks.map(|check| (check, Status::Unknown, String::new())));
}
