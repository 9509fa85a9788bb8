//! The command line, one file per command. Data goes to standard output, and everything else to standard error.

mod acl;
mod broker;
mod client;
mod cluster;
mod completions;
mod consume;
mod doctor;
mod environment;
mod group;
mod loadgen;
mod log;
mod moves;
mod partition;
mod position;
mod produce;
mod quorum;
mod quota;
mod rebalance;
mod record;
mod serve;
mod settings;
mod table;
mod topic;
mod txn;
mod user;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::runtime::logging;

/// A replicated log broker with Kafka's model.
#[derive(Parser)]
#[command(name = "millrace", version)]
struct Cli {
    /// The least severe messages to log: error, warn, info, debug, trace or off
    #[arg(long, global = true, env = "MILLRACE_LOG", default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,

    /// How to write them
    #[arg(long, global = true, env = "MILLRACE_LOG_FORMAT", value_enum, ignore_case = true, default_value_t)]
    #[arg(value_name = "FORMAT")]
    log_format: logging::Format,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one broker
    Serve(serve::Serve),
    /// Run several brokers on this machine, or check, rebalance and configure a cluster
    Cluster(cluster::Args),
    /// Drain a broker, or show and change its settings
    Broker(broker::Args),
    /// Create, list, describe, change and delete topics
    Topic(topic::Args),
    /// Move partitions, elect their leaders, and delete their oldest records
    Partition(partition::Args),
    /// Send each line of standard input as a record
    Produce(produce::Args),
    /// Print each record's value as a line
    Consume(consume::Args),
    /// List, describe, move and delete consumer groups
    Group(group::Args),
    /// List, describe and abort transactions
    Txn(txn::Args),
    /// Create, list and delete the users who log in with SASL
    User(user::Args),
    /// Add, list and remove the ACLs that say who may do what
    Acl(acl::Args),
    /// Limit how fast users and applications produce and fetch
    Quota(quota::Args),
    /// Show the cluster's replicated state
    Quorum(quorum::Args),
    /// Print or check segment files, without a broker
    Log(log::Args),
    /// Check that this host suits a broker, without changing it
    Doctor(doctor::Args),
    /// Measure a cluster under load and faults, and audit every acknowledged record
    Loadgen(loadgen::Args),
    /// Print the script that completes these commands in a shell
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(serve) => serve.run(),
            Self::Cluster(args) => cluster::run(args),
            Self::Broker(args) => broker::run(args),
            Self::Topic(args) => topic::run(args),
            Self::Partition(args) => partition::run(args),
            Self::Produce(args) => produce::run(args),
            Self::Consume(args) => consume::run(args),
            Self::Group(args) => group::run(args),
            Self::Txn(args) => txn::run(args),
            Self::User(args) => user::run(args),
            Self::Acl(args) => acl::run(args),
            Self::Quota(args) => quota::run(args),
            Self::Quorum(args) => quorum::run(args),
            Self::Log(args) => log::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Loadgen(args) => loadgen::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}

pub fn main() -> ExitCode {
    let mut flags = environment::ignore_empty(Cli::command());
    let Cli { log_level, log_format, command } =
        Cli::from_arg_matches(&flags.get_matches_mut()).unwrap_or_else(|error| error.format(&mut flags).exit());
    logging::init(log_level, log_format);
    let outcome = command.run().inspect_err(|error| logging::report_failure(&format!("{error:#}")));
    logging::flush();
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
