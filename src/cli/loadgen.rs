//! `millrace loadgen`.

use anyhow::Result;

pub type Args = Box<millrace_loadgen::Command>;

pub fn run(mut command: Args) -> Result<()> {
    if let Some(settings) = command.local_settings() {
        settings.splice(..0, super::environment::for_local_brokers()?);
    }
    match command.run()? {
        0 => Ok(()),
        status => std::process::exit(status.into()),
    }
}
