//! The `millrace` command, run as a user runs it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{BINARY, eventually};

/// Killed if the test ends first.
pub struct Running(pub Child);

impl Running {
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the command to end", || self.0.try_wait().unwrap().ok_or("it still runs"))
    }

    pub fn stop(&mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        self.wait()
    }

    pub fn lines(&mut self) -> impl Iterator<Item = String> + use<> {
        BufReader::new(self.0.stdout.take().unwrap()).lines().map(Result::unwrap)
    }

    pub fn errors(&mut self) -> String {
        std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // SIGTERM lets `cluster` take its brokers with it.
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

/// Runs commands with these brokers in `MILLRACE_BROKERS`. Arguments are split at spaces.
pub struct Shell(pub String);

impl Shell {
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(BINARY);
        command.args(arguments.split(' ')).env("MILLRACE_BROKERS", &self.0).env_remove("MILLRACE_LOG");
        command.env_remove("MILLRACE_LOG_FORMAT");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn start(&self, arguments: &str) -> Running {
        Running(self.command(arguments).spawn().unwrap())
    }

    /// Standard output if it succeeds, and standard error if not.
    pub fn pipe(&self, arguments: &str, input: &[u8]) -> Result<Vec<u8>, String> {
        let mut child = self.command(arguments).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        });
        let errors = String::from_utf8(output.stderr).unwrap();
        match output.status.code() {
            Some(0) if errors.is_empty() => Ok(output.stdout),
            Some(1 | 2) if output.stdout.is_empty() => Err(errors),
            _ => panic!("`{arguments}` ended with {}: {errors}", output.status),
        }
    }

    #[track_caller]
    pub fn text(&self, arguments: &str) -> String {
        String::from_utf8(self.pipe(arguments, b"").unwrap()).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(arguments)).unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, arguments: &str, input: &[u8], words: &str) {
        let error = self.pipe(arguments, input).unwrap_err();
        assert!(error.contains(words), "`{arguments}` should mention {words:?}: {error}");
    }
}
