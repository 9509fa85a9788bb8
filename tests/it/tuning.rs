//! `tuning/apply`, always against a scratch root.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use millrace::config::Config;

use crate::harness::*;

const TUNING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tuning");
const SWAPPINESS: &str = "proc/sys/vm/swappiness";
const GOVERNOR: &str = "sys/devices/system/cpu/cpufreq/policy1/scaling_governor";
const SYSCTL_FILE: &str = "etc/sysctl.d/60-millrace.conf";

/// A host whose kernel has only these two of the settings.
fn host() -> tempfile::TempDir {
    let root = tempfile::Builder::new().prefix("a root ").tempdir().unwrap();
    for (path, value) in [(SWAPPINESS, "60\n"), (GOVERNOR, "powersave\n")] {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, value).unwrap();
    }
    root
}

fn apply(root: &Path, args: &[&str]) -> Output {
    Command::new(format!("{TUNING}/apply")).arg("--root").arg(root).args(args).output().unwrap()
}

fn read(root: &Path, path: &str) -> String {
    fs::read_to_string(root.join(path)).unwrap()
}

fn contents(root: &Path) -> Vec<String> {
    files_under(root).iter().map(|path| format!("{path:?}: {}", fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn a_dry_run_tells_what_would_change_and_changes_nothing() {
    let root = host();
    let before = contents(root.path());
    let output = apply(root.path(), &["--dry-run", "latency"]);
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    assert!(["60 -> 1", "powersave -> performance", SYSCTL_FILE].iter().all(|words| text.contains(words)), "{text}");
    assert_eq!(contents(root.path()), before);
    assert!(!root.path().join("etc").exists());
}

#[test]
fn a_profile_takes_effect_now_and_at_boot_and_replaces_the_last_one() {
    let host = host();
    let root = host.path();
    assert!(apply(root, &["throughput"]).status.success());
    assert_eq!([read(root, SWAPPINESS), read(root, GOVERNOR)], ["1\n", "performance\n"]);
    assert!(read(root, SYSCTL_FILE).contains("tcp_rmem") && !root.join("proc/sys/net").exists());
    assert!(read(root, "etc/tmpfiles.d/60-millrace.conf").contains("scaling_governor"));
    assert!(read(root, "etc/security/limits.d/60-millrace.conf").contains("nofile"));

    let again = apply(root, &["throughput"]);
    assert!(String::from_utf8_lossy(&again.stdout).lines().all(|line| line.starts_with("absent")), "{again:?}");
    assert!(apply(root, &["latency"]).status.success());
    assert!(!read(root, SYSCTL_FILE).contains("tcp_rmem"));
}

#[test]
fn bad_usage_changes_nothing() {
    let root = host();
    for args in [&[][..], &["common"], &["latency", "--dryrun"], &["latency", "throughput"], &["latency", "--root"]] {
        assert_eq!(apply(root.path(), args).status.code(), Some(2), "{args:?}");
    }
    assert_eq!(apply(&root.path().join("absent"), &["latency"]).status.code(), Some(2));
    assert_eq!(read(root.path(), SWAPPINESS), "60\n");
}

#[test]
fn every_setting_has_its_reason_and_the_broker_accepts_its_own() {
    for path in files_under(Path::new(TUNING)).iter().filter(|path| !path.ends_with("apply")) {
        let text = fs::read_to_string(path).unwrap();
        if path.ends_with("seccomp.json") {
            let profile: serde_json::Value = serde_json::from_str(&text).unwrap();
            assert!(profile["syscalls"].as_array().unwrap().iter().all(|rule| rule["comment"].is_string()));
            continue;
        }
        assert!(text.split("\n\n").all(|paragraph| paragraph.starts_with("# ")), "{}", path.display());
        if path.ends_with("server.properties") {
            Config::load(Some(path), &[]).unwrap();
        }
    }
}

#[test]
fn help_shows_the_usage_and_changes_nothing() {
    let root = host();
    let before = contents(root.path());
    let output = apply(root.path(), &["latency", "--help"]);
    assert!(output.status.success() && output.stdout.starts_with(b"usage: tuning/apply"), "{output:?}");
    assert_eq!(contents(root.path()), before);
}
