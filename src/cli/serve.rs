//! `millrace serve`: one broker.

use std::path::PathBuf;

use crate::config::Config;
use crate::{api, runtime};

#[derive(clap::Args)]
pub struct Serve {
    /// A server.properties file. Without one: a cluster of one on 127.0.0.1:9092, with its data in ./data
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// A setting that overrides the file; may be repeated
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

impl Serve {
    pub fn config(&self) -> anyhow::Result<Config> {
        let config = Config::load(self.config.as_deref(), &self.overrides)?;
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
