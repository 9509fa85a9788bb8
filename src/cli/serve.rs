//! `millrace serve`: one broker.

use std::path::PathBuf;

use crate::config::Config;
use crate::{api, runtime};

#[derive(clap::Args)]
pub struct Serve {
    /// A server.properties file. Without one: a cluster of one on 127.0.0.1:9092, with its data in ./data
    #[arg(long, env = "MILLRACE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// A setting; may be repeated. It overrides variables such as MILLRACE_LOG_DIRS, which override the file
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

impl Serve {
    pub fn config(&self) -> anyhow::Result<Config> {
        let config = Config::load_with(self.config.as_deref(), super::environment::settings()?, &self.overrides)?;
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(config)
    }

    pub fn run(self) -> anyhow::Result<()> {
        let config = self.config()?;
        runtime::process::prepare();
        runtime::logging::detach()?;
        api::serve(config)
    }
}
