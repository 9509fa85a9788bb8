//! `millrace user`: who can log in with SASL.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use millrace_wire::access::UserInfo;
use millrace_wire::scram::{DEFAULT_ITERATIONS, Mechanism};
use serde_json::{Value, json};

use super::client::{Brokers, Format, write_json};
use super::table::write_table;
use crate::config::read_password;
use crate::runtime::process::without_echo;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a user, or change its password, which is asked for or read from standard input
    #[command(visible_alias = "create")]
    Set {
        name: String,

        /// Take the password from the first line of this file
        #[arg(long, value_name = "FILE")]
        password_file: Option<PathBuf>,

        /// SCRAM-SHA-256 or SCRAM-SHA-512 [default: both]
        #[arg(long = "mechanism", value_name = "NAME", value_delimiter = ',', value_parser = parse_mechanism)]
        mechanisms: Vec<Mechanism>,

        /// How often the password is hashed, from 4096 to 16384
        #[arg(long, default_value_t = DEFAULT_ITERATIONS, value_name = "N")]
        iterations: u32,
    },
    /// Print each user's mechanisms
    List {
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Delete a user's credentials. Its ACLs and quotas stay
    Delete { name: String },
}

fn parse_mechanism(text: &str) -> Result<Mechanism, &'static str> {
    Mechanism::named(text).ok_or("use SCRAM-SHA-256 or SCRAM-SHA-512")
}

pub fn run(Args { brokers, action }: Args) -> Result<()> {
    match action {
        Action::Set { name, password_file, mechanisms, iterations } => {
            let password = password(password_file.as_deref())?;
            let mechanisms = if mechanisms.is_empty() { Mechanism::ALL.into() } else { mechanisms };
            brokers.administer(async |admin, _| Ok(admin.set_user(&name, &password, &mechanisms, iterations).await?))
        }
        Action::Delete { name } => brokers.administer(async |admin, _| Ok(admin.delete_user(&name).await?)),
        Action::List { format } => brokers.administer(async |admin, output| {
            let users = admin.users().await?;
            let mechanism = |it: &UserInfo| Mechanism::from_code(it.mechanism as i8).map_or("unknown", Mechanism::name);
            if format == Format::Json {
                let described =
                    |it: &UserInfo| json!({ "user": it.user, "mechanism": mechanism(it), "iterations": it.iterations });
                return Ok(write_json(output, &Value::from_iter(users.iter().map(described)))?);
            }
            let row = |it: &UserInfo| [it.user.clone(), mechanism(it).to_owned(), it.iterations.to_string()];
            Ok(write_table(output, ["user", "mechanism", "iterations"], users.iter().map(row))?)
        }),
    }
}

/// There is no flag for it, since every user of a machine can read a command line.
fn password(file: Option<&Path>) -> Result<String> {
    if let Some(file) = file {
        return File::open(file)
            .and_then(read_password)
            .map_err(|error| anyhow!("cannot use {}: {error}", file.display()));
    }
    let read = || read_password(io::stdin()).map_err(|error| anyhow!("cannot use standard input: {error}"));
    if !io::stdin().is_terminal() {
        return read();
    }
    let ask = |prompt: &str| {
        without_echo(|| {
            eprint!("{prompt}: ");
            read()
        })?
    };
    let password = ask("Password")?;
    ensure!(password == ask("Once more")?, "the passwords differ");
    Ok(password)
}
