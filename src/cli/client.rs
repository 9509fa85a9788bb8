//! What the commands that talk to a cluster share: the brokers' option, a runtime, and output.

use std::io::{self, BufWriter, StdoutLock, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, anyhow};
use millrace_client::{Admin, BrokerId, ClientConfig, Error};
use millrace_loadgen::SecurityFlags;
use tokio::io::Interest;
use tokio::net::unix::pipe;

#[derive(clap::Args)]
pub struct Brokers {
    /// Any of the cluster's brokers
    #[arg(short, long, global = true, env = "MILLRACE_BROKERS", default_value = "127.0.0.1:9092")]
    #[arg(value_name = "HOST:PORT[,...]")]
    brokers: ClientConfig,

    /// How long to retry a call or a record before giving up
    #[arg(long, global = true, default_value_t = 15_000, value_name = "MS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    timeout_ms: u64,

    /// The name by which a quota can tell this application from others
    #[arg(long, global = true, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub client_id: Option<String>,

    #[command(flatten)]
    security: SecurityFlags,
}

impl Brokers {
    pub fn config(&self) -> Result<ClientConfig> {
        let call_timeout = Duration::from_millis(self.timeout_ms);
        Ok(ClientConfig {
            security: self.security.resolve()?,
            client_id: self.client_id.clone().unwrap_or_default(),
            call_timeout,
            connect_timeout: self.brokers.connect_timeout.min(call_timeout),
            ..self.brokers.clone()
        })
    }

    /// Runs a command that needs an `Admin`.
    pub fn administer(&self, command: impl AsyncFnOnce(&Admin, &mut Output) -> Result<()>) -> Result<()> {
        run(async |output| command(&Admin::connect(&self.config()?).await.map_err(explain)?, output).await)
    }
}

/// Adds the fix to a failure to connect.
pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Connection(_) => anyhow!("{error}. Start one with `millrace serve`, or name one with -b HOST:PORT"),
        Error::Tls(_) => anyhow!("{error}. Check --tls-ca, and --tls-cert if the broker asks for one"),
        error => error.into(),
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub type Output = BufWriter<Stdout>;

/// Marks its errors, to tell them from those of a command's files and sockets.
pub struct Stdout(StdoutLock<'static>);

#[derive(Debug, thiserror::Error)]
#[error("cannot write to standard output: {0}")]
struct OutputError(io::Error);

impl OutputError {
    fn mark(error: io::Error) -> io::Error {
        io::Error::new(error.kind(), Self(error))
    }

    fn is_reader_gone(error: &io::Error) -> bool {
        error.kind() == io::ErrorKind::BrokenPipe && error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map_err(OutputError::mark)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map_err(OutputError::mark)
    }
}

/// Runs a command. It ends quietly if the reader of its output goes away, as `head` does.
pub fn run(command: impl AsyncFnOnce(&mut Output) -> Result<()>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut output = BufWriter::with_capacity(64 << 10, Stdout(io::stdout().lock()));
    let result = runtime.block_on(command(&mut output));
    // A name look-up that hangs must not delay the exit.
    runtime.shutdown_background();
    let flushed = output.flush().map_err(anyhow::Error::from);
    match result.and(flushed) {
        Err(error) if error.downcast_ref().is_some_and(OutputError::is_reader_gone) => Ok(()),
        result => result,
    }
}

/// Runs a command that follows a stream, and so might not write again for long after its reader has gone.
pub async fn while_output_is_read(command: impl Future<Output = Result<()>>) -> Result<()> {
    let closed = async {
        // A file cannot be polled, and has no reader to lose.
        let output = pipe::Sender::from_owned_fd_unchecked(io::stdout().as_fd().try_clone_to_owned()?)?;
        output.ready(Interest::ERROR).await.map(drop)
    };
    tokio::select! {
        biased;
        result = command => result,
        Ok(()) = closed => Ok(()),
    }
}

pub fn write_json(output: &mut Output, value: &serde_json::Value) -> io::Result<()> {
    writeln!(output, "{value}")
}

pub fn parse_pair(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).ok_or_else(|| format!("{text:?} is not KEY=VALUE"))
}

pub fn parse_broker(text: &str) -> Result<BrokerId, String> {
    text.trim().parse().ok().filter(|id| *id >= 0).map(BrokerId).ok_or_else(|| format!("{text:?} is not a broker's id"))
}
