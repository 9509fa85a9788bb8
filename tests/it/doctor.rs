//! `millrace doctor`, on the machine that runs the tests.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

use crate::harness::*;

/// `limits` are shell commands that hold only for the doctor's process.
fn doctor(limits: &str, data_dir: &Path, format: &str) -> Output {
    let script = format!(r#"{limits} exec "$@""#);
    let setting = format!("log.dirs={}", data_dir.display());
    Command::new("sh")
        .args(["-c", &script, "sh", BINARY, "doctor", "-X", &setting, "--format", format])
        .output()
        .unwrap()
}

fn finding(output: &Output, check: &str) -> Value {
    let json: Value = serde_json::from_slice(&output.stdout).unwrap();
    json["findings"].as_array().unwrap().iter().find(|finding| finding["check"] == check).expect(check).clone()
}

#[test]
fn a_fit_host_passes_and_nothing_is_left_on_it() {
    let dir = scratch_dir();
    let output = doctor("", &dir.path().join("not/yet/there"), "json");
    assert!(output.status.success(), "{output:?}");
    for check in ["kernel", "io_uring", "O_DIRECT"] {
        assert_eq!(finding(&output, check)["status"], "ok");
    }
    assert!(finding(&output, "sync latency")["found"].as_str().unwrap().starts_with("p50 "));
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn warnings_come_with_their_fixes_and_do_not_fail() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let output = doctor("ulimit -n 256;", dir.path(), "text");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    for words in ["WARN  descriptors", "fix: set `LimitNOFILE", "WARN  O_DIRECT", "tmpfs", "fix: put log.dirs on"] {
        assert!(text.contains(words), "{words}: {text}");
    }
}

#[test]
fn everything_that_would_stop_a_broker_is_reported_at_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = doctor("ulimit -l 64;", &file.path().join("data"), "json");
    assert_eq!(output.status.code(), Some(1));
    for (check, fix) in [("memlock", "ulimit -l"), ("filesystem", "permissions")] {
        let finding = finding(&output, check);
        assert!(finding["status"] == "fail" && finding["fix"].as_str().unwrap().contains(fix), "{finding}");
    }
}

#[test]
fn the_directories_to_check_come_from_the_config_file() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let file = dir.path().join("server.properties");
    std::fs::write(&file, format!("log.dirs={}\n", dir.path().display())).unwrap();
    let output = Command::new(BINARY).args(["doctor", "--format", "json", "--config"]).arg(file).output().unwrap();
    assert_eq!(finding(&output, "O_DIRECT")["status"], "warn");
    assert!(String::from_utf8_lossy(&output.stdout).contains("tmpfs"), "{output:?}");
}
