//! The certificates, secret and first user of a secured local cluster.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use millrace_client::Security;
use millrace_wire::sasl::{SecurityProtocol, random_nonce};
use millrace_wire::x509::Authority;

use super::properties::{Lines, path_text, render};
use crate::SecurityFlags;

const ADMIN: &str = "admin";
const AUTHORITY: &str = "ca.pem";
const BROKER_IDENTITY: &str = "broker.pem";
const ADMIN_IDENTITY: &str = "admin.pem";
const ADMIN_PASSWORD: &str = "admin.password";
const SECRET: &str = "cluster.secret";

pub(super) struct Keys {
    pub protocol: SecurityProtocol,
    /// The cluster's directory, as an absolute path.
    pub dir: PathBuf,
}

impl Keys {
    pub fn client_file(&self) -> Option<PathBuf> {
        (self.protocol != SecurityProtocol::PLAINTEXT).then(|| self.dir.join("client.properties"))
    }

    /// Brokers always have a secret, and have TLS between them if their clients do.
    pub fn broker_settings(&self, has_acls: bool) -> Result<Lines<'static>> {
        let mut lines = Vec::new();
        if self.protocol != SecurityProtocol::PLAINTEXT {
            lines.push(("cluster.secret.file", self.named(SECRET)?));
        }
        if self.protocol != SecurityProtocol::PLAINTEXT && has_acls {
            lines.push(("super.users", format!("User:{ADMIN};User:CN={ADMIN}")));
        }
        if self.protocol.tls {
            lines.push(("ssl.keystore.location", self.named(BROKER_IDENTITY)?));
            lines.push(("ssl.truststore.location", self.named(AUTHORITY)?));
            lines.push(("ssl.client.auth", "required".to_owned()));
            lines.push(("peer.security.protocol", "SSL".to_owned()));
        }
        if self.protocol.sasl {
            lines.push(("initial.user", ADMIN.to_owned()));
            lines.push(("initial.user.password.file", self.named(ADMIN_PASSWORD)?));
        }
        Ok(lines)
    }

    /// Makes the files that an earlier run has not left, and gives what the user `admin` connects with.
    pub fn prepare(&self) -> Result<Security> {
        let Some(client_file) = self.client_file() else { return Ok(Security::default()) };
        for name in [SECRET, ADMIN_PASSWORD].into_iter().filter(|name| !self.path(name).exists()) {
            write_private(&self.path(name), &format!("{}\n", random_nonce()))?;
        }
        if !self.path(AUTHORITY).exists() {
            let authority = Authority::new("Millrace local cluster");
            write_private(&self.path(BROKER_IDENTITY), &authority.issue("broker", &["localhost", "127.0.0.1"]))?;
            write_private(&self.path(ADMIN_IDENTITY), &authority.issue(ADMIN, &[]))?;
            write_private(&self.path(AUTHORITY), &authority.certificate())?;
        }
        write_private(&client_file, &render(self.client_settings()?))?;
        SecurityFlags::from_file(&client_file).resolve()
    }

    /// As Kafka's Java tools take them.
    fn client_settings(&self) -> Result<Lines<'static>> {
        let mut lines = vec![("security.protocol", self.protocol.to_string())];
        if self.protocol.tls {
            lines.extend([("ssl.truststore.type", "PEM".into()), ("ssl.truststore.location", self.named(AUTHORITY)?)]);
        }
        if self.protocol.sasl {
            let password = crate::read_text(&self.path(ADMIN_PASSWORD))?;
            let password = password.lines().next().unwrap_or_default().replace('\\', "\\\\").replace('"', "\\\"");
            let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
            lines.push(("sasl.mechanism", "SCRAM-SHA-256".to_owned()));
            lines
                .push(("sasl.jaas.config", format!("{module} required username=\"{ADMIN}\" password=\"{password}\";")));
        } else {
            lines.extend([("ssl.keystore.type", "PEM".into()), ("ssl.keystore.location", self.named(ADMIN_IDENTITY)?)]);
        }
        Ok(lines)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.join("security").join(name)
    }

    fn named(&self, name: &str) -> Result<String> {
        path_text(&self.path(name))
    }
}

/// If it is new, only its owner can read it. Makes its directory too.
pub(super) fn write_private(path: &Path, text: &str) -> Result<()> {
    let write = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(text.as_bytes())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
