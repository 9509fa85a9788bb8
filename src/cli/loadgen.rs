//! `millrace loadgen`.

use anyhow::Result;

pub type Args = Box<millrace_loadgen::Command>;

pub fn run(command: Args) -> Result<()> {
    match command.run()? {
        0 => Ok(()),
        status => std::process::exit(status.into()),
    }
}
