//! Which of this process's variables are a broker's settings.

use anyhow::Result;
use clap::{Command, CommandFactory};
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
