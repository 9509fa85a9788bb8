//! The TLS and SASL options of every command that is a client.

mod properties;

use std::convert::Infallible;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use millrace_client::{Login, Security, Tls};
use millrace_wire::sasl::{Mechanism, SecurityProtocol};
use millrace_wire::secret::{HIDDEN, Secret};

const HEADING: &str = "Security";

#[derive(Clone, Debug, Default, clap::Args)]
pub struct SecurityFlags {
    /// Use TLS. The options below for it imply this one
    #[arg(long, global = true, env = "MILLRACE_TLS", help_heading = HEADING)]
    #[arg(value_parser = clap::builder::FalseyValueParser::new())]
    tls: bool,

    /// The authorities to trust, in PEM [default: the system's]
    #[arg(long, global = true, env = "MILLRACE_TLS_CA", value_name = "FILE", help_heading = HEADING)]
    tls_ca: Option<PathBuf>,

    /// This client's certificate, in PEM
    #[arg(long, global = true, env = "MILLRACE_TLS_CERT", value_name = "FILE", help_heading = HEADING)]
    tls_cert: Option<PathBuf>,

    /// Its key [default: in the same file]
    #[arg(long, global = true, env = "MILLRACE_TLS_KEY", value_name = "FILE", help_heading = HEADING)]
    tls_key: Option<PathBuf>,

    /// Log in as this user
    #[arg(long, global = true, env = "MILLRACE_SASL_USER", value_name = "NAME", help_heading = HEADING)]
    sasl_user: Option<String>,

    /// A file whose first line is the password
    #[arg(long, global = true, env = "MILLRACE_SASL_PASSWORD_FILE", value_name = "FILE", help_heading = HEADING)]
    sasl_password_file: Option<PathBuf>,

    /// The password, if there is no such file. Use the variable, since anyone can see a command line
    #[arg(long, global = true, env = "MILLRACE_SASL_PASSWORD", value_name = "TEXT", help_heading = HEADING)]
    #[arg(hide_env_values = true, allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| Ok::<_, Infallible>(Secret(text.to_owned())))]
    sasl_password: Option<Secret>,

    /// SCRAM-SHA-256, SCRAM-SHA-512, or over TLS PLAIN [default: SCRAM-SHA-256]
    #[arg(long, global = true, env = "MILLRACE_SASL_MECHANISM", value_name = "NAME", help_heading = HEADING)]
    sasl_mechanism: Option<Mechanism>,

    /// A properties file for Kafka's Java client or librdkafka, for whatever these options leave out
    #[arg(long, global = true, env = "MILLRACE_COMMAND_CONFIG", value_name = "FILE", help_heading = HEADING)]
    command_config: Option<PathBuf>,
}

impl SecurityFlags {
    pub(crate) fn from_file(path: &Path) -> Self {
        Self { command_config: Some(path.to_owned()), ..Self::default() }
    }

    /// Reads the files that the options name.
    pub fn resolve(&self) -> Result<Security> {
        let (protocol, file) = self.command_config.as_deref().map(properties::read).transpose()?.unwrap_or_default();
        let SecurityProtocol { tls, sasl } = protocol;
        let tls = tls || self.tls || self.tls_ca.is_some() || self.tls_cert.is_some() || self.tls_key.is_some();
        let sasl =
            sasl || self.sasl_user.is_some() || self.sasl_password_file.is_some() || self.sasl_password.is_some();
        Ok(Security {
            tls: tls.then(|| self.tls(&file)).transpose()?,
            login: sasl.then(|| self.login(&file)).transpose()?,
        })
    }

    fn tls(&self, file: &Self) -> Result<Tls> {
        let Self { tls_cert, tls_key, .. } =
            if self.tls_cert.is_some() || self.tls_key.is_some() { self } else { file };
        ensure!(tls_cert.is_some() || tls_key.is_none(), "a key needs its certificate: give --tls-cert");
        let identity = tls_cert.as_deref().map(|certificate| (certificate, tls_key.as_deref().unwrap_or(certificate)));
        Ok(Tls::new(self.tls_ca.as_deref().or(file.tls_ca.as_deref()), identity)?)
    }

    fn login(&self, file: &Self) -> Result<Login> {
        let user = self.sasl_user.as_ref().or(file.sasl_user.as_ref()).filter(|user| !user.is_empty());
        let user = user.context("a login needs a user: give --sasl-user")?;
        let password = match &self.sasl_password_file {
            Some(path) => crate::read_text(path)?.lines().next().map(str::to_owned),
            None => self.sasl_password.as_ref().or(file.sasl_password.as_ref()).map(|password| password.0.clone()),
        };
        let password = password.filter(|password| !password.is_empty());
        let mut login = Login::new(
            user,
            password.context("a login needs a password: give --sasl-password-file, or MILLRACE_SASL_PASSWORD")?,
        );
        login.mechanism = self.sasl_mechanism.or(file.sasl_mechanism).unwrap_or(login.mechanism);
        Ok(login)
    }
}

/// The value of a broker's or librdkafka's setting, as a report may show it.
pub(crate) fn shown<'a>(name: &str, value: &'a str) -> &'a str {
    let name = name.trim().to_ascii_lowercase();
    let is_path = name.ends_with(".file") || name.ends_with(".location");
    let is_secret =
        ["password", "passphrase", "secret", "jaas", "key", "oauthbearer"].iter().any(|word| name.contains(word));
    if is_secret && !is_path { HIDDEN } else { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_shows_paths_and_hides_secrets() {
        for name in ["cluster.secret", "sasl.password", "ssl.key.pem", "sasl.jaas.config", "SASL.OAUTHBEARER.CONFIG"] {
            assert_eq!(shown(name, "x"), HIDDEN, "{name}");
        }
        assert_eq!(["cluster.secret.file", "ssl.key.location", "shards"].map(|name| shown(name, "x")), ["x"; 3]);
    }
}
