//! Which of this process's variables are a broker's settings, and which stand for flags.

use anyhow::Result;
use clap::{Arg, Command, CommandFactory};
use millrace_loadgen::HOOK_VARIABLES;

use crate::config::Environment;

pub fn settings() -> Result<Environment> {
    let flags = super::Cli::command();
    let has_other_use = |variable: &str| is_for_a_flag(&flags, variable) || HOOK_VARIABLES.contains(&variable);
    Ok(Environment::new(std::env::vars_os(), has_other_use)?)
}

/// As `-X` would give them to the brokers of a local cluster.
pub fn for_local_brokers() -> Result<Vec<String>> {
    let mut overrides = settings()?.overrides()?;
    overrides.retain(|setting| !millrace_loadgen::cluster::is_per_broker(setting));
    Ok(overrides)
}

/// An empty variable counts as not set, where `clap` would take it for a value.
pub fn ignore_empty(command: Command) -> Command {
    let is_empty = |flag: &Arg| flag.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    command.mut_args(|flag| if is_empty(&flag) { flag.env(None) } else { flag }).mut_subcommands(ignore_empty)
}

fn is_for_a_flag(command: &Command, variable: &str) -> bool {
    command.get_arguments().any(|argument| argument.get_env().is_some_and(|name| name == variable))
        || command.get_subcommands().any(|command| is_for_a_flag(command, variable))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn no_flag_takes_the_variable_of_a_setting() {
        let flags = crate::cli::Cli::command();
        assert!(is_for_a_flag(&flags, "MILLRACE_BROKERS"));
        for setting in Config::default().describe_broker() {
            let variable = format!("MILLRACE_{}", setting.name.replace('.', "_").to_ascii_uppercase());
            assert!(!is_for_a_flag(&flags, &variable), "{variable}");
        }
    }
}
