//! Settings from environment variables: `MILLRACE_LOG_DIRS` is `log.dirs`.

use std::ffi::OsString;

use super::values::{Entry, Origin, Scope, Values, shorten};
use super::{ConfigError, table};

const PREFIX: &str = "MILLRACE_";

/// The variables that are meant as settings.
#[derive(Default)]
pub struct Environment(Vec<Entry>);

impl Environment {
    /// `has_other_use` is asked of each variable's name.
    pub fn new(
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        has_other_use: impl Fn(&str) -> bool,
    ) -> Result<Self, ConfigError> {
        let mut entries = Vec::new();
        for (variable, value) in variables {
            let variable = variable.to_string_lossy();
            let Some(words) = variable.strip_prefix(PREFIX).filter(|_| !has_other_use(&variable)) else { continue };
            let place = shorten(&variable.escape_debug().to_string());
            let value = value.into_string().map_err(|_| ConfigError(format!("{place}: give its value in UTF-8")))?;
            // Compose and shell scripts leave a variable empty when they have no value for it.
            if !value.trim().is_empty() && !is_from_kubernetes(words, &value) {
                entries.push(Entry { name: setting_of(words), value, place: Some(place), origin: Origin::Environment });
            }
        }
        entries.sort_by(|one, other| one.place.cmp(&other.place));
        Ok(Self(entries))
    }

    /// As `key=value`, to hand on to brokers. Each is checked here, where its variable can still be named.
    pub fn overrides(self) -> Result<Vec<String>, ConfigError> {
        let pair = |Entry { name, value, .. }: &Entry| {
            let aliased = table::rows().find(|row| row.alias == Some(name.as_str()));
            format!("{}={value}", aliased.map_or(name.as_str(), |row| row.name))
        };
        let overrides = self.0.iter().map(pair).collect();
        Values::new(Scope::Broker, self.0).map(|_| overrides)
    }

    pub(super) fn into_entries(self) -> Vec<Entry> {
        self.0
    }
}

/// As in Apache Kafka's image, `_` is a dot, `__` an underscore and `___` a hyphen.
fn setting_of(words: &str) -> String {
    let parts: Vec<_> = words.replace("___", "-").split("__").map(|part| part.replace('_', ".")).collect();
    parts.join("_").to_ascii_lowercase()
}

pub(super) fn variable_of(setting: &str) -> String {
    PREFIX.to_owned() + &setting.replace('_', "__").replace('-', "___").replace('.', "_").to_ascii_uppercase()
}

/// Kubernetes describes each service to every pod, and the service may be named `millrace` or `millrace-anything`.
fn is_from_kubernetes(words: &str, value: &str) -> bool {
    let words: Vec<_> = words.split('_').collect();
    let describes_service = |pair: &[&str]| match pair {
        ["SERVICE", "HOST" | "PORT"] => true,
        ["PORT", number] => number.parse::<u16>().is_ok(),
        _ => false,
    };
    words.windows(2).any(describes_service) || words.ends_with(&["PORT"]) && value.contains("://")
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;
    use crate::config::Config;

    fn environment(variables: &[&str]) -> Environment {
        let pairs = variables.iter().map(|text| text.split_once('=').unwrap());
        Environment::new(pairs.map(|(name, value)| (name.into(), value.into())), |name| name == "MILLRACE_LOG").unwrap()
    }

    fn error(variables: &[&str]) -> String {
        Config::load_with(None, environment(variables), &[]).unwrap_err().to_string()
    }

    #[test]
    fn every_setting_has_a_variable() {
        let names = table::rows().flat_map(|row| [Some(row.name), row.alias]).flatten();
        for name in names.chain(["listener.name.sasl_ssl.scram-sha-256.x"]) {
            let entries = environment(&[&format!("{}=a://1", variable_of(name))]).into_entries();
            assert!(entries.iter().map(|entry| &entry.name).eq([name]), "{name}");
        }
    }

    #[test]
    fn a_variable_overrides_the_file_under_either_name_and_yields_to_the_command_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "node.id=1\nnum.partitions=1\nshards=1\nlog.dirs=/file\n").unwrap();
        let variables =
            ["MILLRACE_BROKER_ID=2\r", "MILLRACE_num_partitions=2", "MILLRACE_SHARDS=", "MILLRACE_LOG_DIR=/variable"];
        let config = Config::load_with(Some(file.path()), environment(&variables), &["log.dirs=/x".into()]).unwrap();
        assert_eq!((config.broker_id.0, config.num_partitions, config.shards), (2, 2, Some(1)));
        assert_eq!(config.log_dir.to_str(), Some("/x"));
    }

    #[test]
    fn a_fault_names_its_variable_and_an_unknown_ones_value_is_not_repeated() {
        for (variable, advice) in [
            ("MILLRACE_NUM_PARTITION=hunter2", "did you mean MILLRACE_NUM_PARTITIONS?"),
            ("MILLRACE_PASSWORT=hunter2", "unset it"),
            ("MILLRACE_=hunter2", "unset it"),
            ("MILLRACE_SHARDS=many", "shards cannot be \"many\""),
            ("MILLRACE_PORT=9092", "use listeners"),
        ] {
            let error = error(&[variable]);
            assert!(error.starts_with(&format!("{}: ", variable.split('=').next().unwrap())), "{error}");
            assert!(error.contains(advice) && !error.contains("hunter2"), "{error}");
            assert_eq!(environment(&[variable]).overrides().unwrap_err().to_string(), error);
        }
        assert!(error(&["MILLRACE_NODE_ID=1", "MILLRACE_BROKER_ID=2"]).contains("are one setting"));
        let not_text = [("MILLRACE_LOG_DIRS".into(), OsString::from_vec(vec![0xff]))];
        assert!(Environment::new(not_text, |_| false).is_err_and(|error| error.0.starts_with("MILLRACE_LOG_DIRS: ")));
    }

    #[test]
    fn variables_that_are_meant_for_something_else_are_passed_over() {
        let others = environment(&[
            "SHARDS=2",
            "MILLRACE_LOG=debug",
            "MILLRACE_SERVICE_HOST=10.0.0.1",
            "MILLRACE_SERVICE_PORT=9092",
            "MILLRACE_SERVICE_PORT_PEERS=9093",
            "MILLRACE_PORT=tcp://10.0.0.1:9092",
            "MILLRACE_PORT_9092_TCP=tcp://10.0.0.1:9092",
            "MILLRACE_PORT_9092_TCP_ADDR=10.0.0.1",
            "MILLRACE_METRICS_PORT=tcp://10.0.0.2:9094",
            "MILLRACE_METRICS_SERVICE_HOST=10.0.0.2",
            "MILLRACE_0_PORT_9092_TCP_PROTO=tcp",
        ]);
        assert_eq!(others.overrides().unwrap(), [""; 0]);
    }
}
