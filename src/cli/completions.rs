//! `millrace completions`.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "To try it in bash: source <(millrace completions bash)")]
pub struct Args {
    /// The shell that is to read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(Args { shell }: Args) -> Result<()> {
    // The generator panics if a write fails, as it does when the reader has gone away.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Cli::command(), "millrace", &mut script);
    super::client::run(async |output| Ok(output.write_all(&script)?))
}
