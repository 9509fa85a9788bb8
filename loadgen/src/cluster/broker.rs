//! One `millrace serve` process and its directory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::child;

/// How long a broker may take to stop cleanly.
const STOP_LIMIT: Duration = Duration::from_secs(20);
const LOG_TAIL_BYTES: u64 = 4096;
const LOG_VARIABLES: [&str; 2] = ["MILLRACE_LOG", "MILLRACE_LOG_FORMAT"];

/// Runs from `server.properties` in its directory, and writes `pid` and `server.log` there. Dropping it kills it.
///
/// Signals go only to a child that has not been waited for, whose pid therefore cannot have been reused.
#[derive(Debug)]
pub struct Broker {
    binary: PathBuf,
    dir: PathBuf,
    process: Option<Child>,
    last_exit: Option<ExitStatus>,
    /// Where the latest process began to write in the log.
    log_start: u64,
}

impl Broker {
    /// Starts nothing yet.
    pub fn new(binary: &Path, dir: &Path) -> Self {
        Self { binary: binary.to_owned(), dir: dir.to_owned(), process: None, last_exit: None, log_start: 0 }
    }

    pub fn config_file(&self) -> PathBuf {
        self.dir.join("server.properties")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.join("data")
    }

    pub fn log_file(&self) -> PathBuf {
        self.dir.join("server.log")
    }

    /// Its `disk.fault.file`, in a cluster with `faulty_disks`.
    pub fn disk_fault_file(&self) -> PathBuf {
        self.dir.join("disk-fault")
    }

    /// Its `transaction.fault.file`, in a cluster with `faulty_coordinators`.
    pub fn transaction_fault_file(&self) -> PathBuf {
        self.dir.join("transaction-fault")
    }

    /// None once the process has been seen to end.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(Child::id)
    }

    pub fn start(&mut self) -> Result<()> {
        self.start_with(&[])
    }

    /// Starts it with `key=value` settings that override its file.
    pub fn start_with(&mut self, overrides: &[&str]) -> Result<()> {
        self.poll_exit();
        ensure!(self.process.is_none(), "the broker in {} is already running", self.dir.display());
        let log = File::options().create(true).append(true).open(self.log_file());
        let log = log.with_context(|| format!("cannot write {}", self.log_file().display()))?;
        (self.log_start, self.last_exit) = (log.metadata()?.len(), None);
        let mut command = Command::new(&self.binary);
        command.arg("serve").arg("--config").arg(self.config_file());
        command.args(overrides.iter().flat_map(|setting| ["-X", setting]));
        for (name, _) in std::env::vars_os().filter(|(name, _)| could_override_the_file(name)) {
            command.env_remove(name);
        }
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let process = child::spawn(command).with_context(|| format!("cannot run {}", self.binary.display()))?;
        let (file, pid) = (self.dir.join("pid"), self.process.insert(process).id());
        fs::write(&file, format!("{pid}\n")).with_context(|| format!("cannot write {}", file.display()))
    }

    /// SIGKILL. Returns when the process is gone.
    pub fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL)?;
        self.process.take().map(|mut process| process.wait()).transpose()?;
        Ok(())
    }

    /// SIGSTOP.
    pub fn freeze(&mut self) -> Result<()> {
        self.signal(Signal::STOP)
    }

    /// SIGCONT.
    pub fn thaw(&mut self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    /// SIGTERM, and SIGKILL if that does not end it in time.
    pub fn stop(&mut self) -> Result<ExitStatus> {
        self.ask_to_stop()?;
        self.wait_for_exit()
    }

    /// How the process ended, given once.
    pub fn poll_exit(&mut self) -> Option<ExitStatus> {
        let status = self.process.as_mut()?.try_wait().ok()??;
        (self.process, self.last_exit) = (None, Some(status));
        Some(status)
    }

    /// How the latest process ended, even if `poll_exit` has told someone else.
    pub(crate) fn exit_status(&mut self) -> Option<ExitStatus> {
        self.poll_exit();
        self.last_exit
    }

    /// The end of what the latest process has printed.
    pub fn log_tail(&self) -> String {
        let mut tail = Vec::new();
        let read = File::open(self.log_file()).and_then(|mut file| {
            let start = file.metadata()?.len().saturating_sub(LOG_TAIL_BYTES).max(self.log_start);
            file.seek(SeekFrom::Start(start))?;
            file.take(LOG_TAIL_BYTES).read_to_end(&mut tail)
        });
        match read {
            Ok(_) => String::from_utf8_lossy(&tail).trim_end().to_owned(),
            Err(error) => format!("cannot read {}: {error}", self.log_file().display()),
        }
    }

    pub(super) fn ask_to_stop(&mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        self.signal_unchecked(Signal::CONT)
    }

    pub(super) fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        let deadline = Instant::now() + STOP_LIMIT;
        while Instant::now() < deadline {
            if let Some(status) = self.poll_exit() {
                return Ok(status);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        self.kill()?;
        bail!("the broker in {} ignored SIGTERM for {STOP_LIMIT:?}, so it was killed", self.dir.display())
    }

    pub(crate) fn signal(&mut self, signal: Signal) -> Result<()> {
        if let Some(status) = self.poll_exit() {
            bail!("the broker in {} had ended ({status}):\n{}", self.dir.display(), self.log_tail());
        }
        self.signal_unchecked(signal)
    }

    fn signal_unchecked(&self, signal: Signal) -> Result<()> {
        let process = self.process.as_ref();
        let process = process.with_context(|| format!("the broker in {} is not running", self.dir.display()))?;
        Ok(kill_process(Pid::from_child(process), signal)?)
    }
}

fn could_override_the_file(variable: &OsStr) -> bool {
    variable.as_encoded_bytes().starts_with(b"MILLRACE_") && !LOG_VARIABLES.iter().any(|kept| variable == *kept)
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}
