//! `millrace loadgen` and `millrace cluster`, run as a user runs them.

mod audit;
mod chaos;
mod cluster;
mod faults;
mod groups;
mod kafka_driver;
mod remote;
mod reports;
mod security;
mod transactions;
mod workloads;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use millrace_loadgen::report::Report;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

/// Light enough for a debug build on a busy machine.
const LIGHT: &str = "--rate 500 --partitions 6 --size 200";

/// A directory in which commands run, and leave `stdout` and `stderr`.
struct Bench {
    dir: tempfile::TempDir,
}

struct Running<'a> {
    bench: &'a Bench,
    child: Child,
}

struct Finished {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Bench {
    fn new() -> Self {
        Self { dir: scratch_dir() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// `words` are split at spaces, and `whole` are not.
    fn spawn(&self, words: &str, whole: &[&str]) -> Running<'_> {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| File::create(self.path(name)).unwrap());
        let mut command = Command::new(BINARY);
        command.args(words.split_whitespace()).args(whole).current_dir(self.dir.path());
        Running { bench: self, child: command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn().unwrap() }
    }

    fn run(&self, words: &str) -> Finished {
        self.spawn(words, &[]).finish()
    }

    fn spawn_local(&self, brokers: usize, options: &str) -> Running<'_> {
        self.spawn(
            &format!("loadgen --local {brokers} --dir data -X shards=1 -X cpus=none --json run.json {options}"),
            &[],
        )
    }

    /// Runs on a local cluster, checks the exit status and that nothing is left, and returns the result.
    #[track_caller]
    fn local(&self, brokers: usize, options: &str, code: i32) -> Report {
        let _turn = Turn::wait();
        self.spawn_local(brokers, options).finish().expect(code);
        assert_eq!(fs::read_dir(self.path("data")).unwrap().count(), 0);
        self.report()
    }

    fn report(&self) -> Report {
        Report::load(&self.path("run.json")).unwrap()
    }

    /// Of every broker that was started under this directory.
    fn pids(&self) -> Vec<i32> {
        let files = files_under(self.dir.path()).into_iter().filter(|file| file.ends_with("pid"));
        files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).collect()
    }
}

impl Running<'_> {
    #[track_caller]
    fn wait_for_output(&self, file: &str, words: &str) -> &Self {
        wait_for(&format!("{words:?} on {file}"), || Ok(self.bench.read(file)), |text| text.contains(words));
        self
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn finish(mut self) -> Finished {
        let code = self.child.wait().unwrap().code();
        Finished { code, stdout: self.bench.read("stdout"), stderr: self.bench.read("stderr") }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    #[track_caller]
    fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.stderr, self.stdout);
        self
    }

    #[track_caller]
    fn expect_error(self, code: i32, words: &str) {
        let stderr = self.expect(code).stderr;
        assert!(stderr.contains(words), "{stderr}");
    }
}

/// A zombie counts as ended: an orphan stays one where nothing reaps it.
#[track_caller]
fn wait_until_ended(pids: &[i32]) {
    for pid in pids {
        let state = || Ok(fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("stat")).ok());
        wait_for("a broker's end", state, |state| state.as_ref().is_none_or(|state| state.contains(") Z ")));
    }
}
