//! `millrace broker`: one broker's settings, and its departure.

use anyhow::Result;
use millrace_client::{BrokerId, Owner};

use super::client::{Brokers, Format, parse_broker};
use super::rebalance;
use super::settings::{self, Edits};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Move every replica off a broker, running or dead, so that it can go for good
    Decommission {
        #[arg(required = true, value_name = "ID", value_parser = parse_broker)]
        ids: Vec<BrokerId>,

        #[command(flatten)]
        options: rebalance::Options,
    },
    /// Print each of a broker's settings, and where it comes from
    Settings {
        #[arg(value_parser = parse_broker)]
        id: BrokerId,

        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Change one broker's settings, without a restart
    Alter {
        #[arg(value_parser = parse_broker)]
        id: BrokerId,

        #[command(flatten)]
        edits: Edits,
    },
}

pub fn run(Args { brokers, action }: Args) -> Result<()> {
    brokers.administer(async |admin, output| match action {
        Action::Decommission { ids, options } => rebalance::decommission(admin, &ids, &options, output).await,
        Action::Settings { id, format } => settings::show(admin, Owner::Broker(id), format, output).await,
        Action::Alter { id, edits } => edits.apply(admin, Owner::Broker(id)).await,
    })
}
