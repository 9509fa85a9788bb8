//! A broker's PEM files, as rustls takes them. They are read again when they change.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;
use std::{fmt, io, thread};

use anyhow::{Context, Result, anyhow};
use millrace_wire::pem::{self, PemError};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, version};

use super::authorities::Authorities;
use crate::config::{Tls, TlsVersion, read_file};
use crate::runtime::Workers;
use crate::runtime::net::Stream;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// A connection keeps the certificates that it began with.
pub struct Certificates(Mutex<Configs>);

struct Configs {
    accepting: Arc<ServerConfig>,
    dialling: Arc<ClientConfig>,
}

/// The contents of the files that a `Tls` names.
#[derive(Clone, PartialEq)]
struct Contents {
    keystore: Vec<u8>,
    key: Vec<u8>,
    truststore: Vec<u8>,
}

impl Certificates {
    /// Reads the files, and looks at them for as long as the result lives.
    pub fn watch(files: &Tls, user: &str, authorities: &Authorities) -> Result<Arc<Self>> {
        let contents = Contents::read(files).map_err(anyhow::Error::msg)?;
        let certificates = Arc::new(Self(Mutex::new(contents.configure(files, user, authorities)?)));
        let (watched, files, user) = (Arc::downgrade(&certificates), files.clone(), user.to_owned());
        let authorities = authorities.clone();
        thread::Builder::new()
            .name("certificates".to_owned())
            .spawn(move || reload(&watched, &files, &user, &authorities, contents))?;
        Ok(certificates)
    }

    pub async fn accept(&self, stream: &Stream, workers: &Workers) -> io::Result<()> {
        let config = self.configs().accepting.clone();
        stream.start_tls(ServerConnection::new(config).map_err(io::Error::other)?, workers).await
    }

    /// The other side's certificate must be for `host`.
    pub async fn dial(&self, stream: &Stream, host: &str, workers: &Workers) -> io::Result<()> {
        let unusable = |_| io::Error::new(io::ErrorKind::InvalidData, format!("no certificate can be for {host:?}"));
        let (name, config) =
            (ServerName::try_from(host.to_owned()).map_err(unusable)?, self.configs().dialling.clone());
        stream.start_tls(ClientConnection::new(config, name).map_err(io::Error::other)?, workers).await
    }

    fn configs(&self) -> MutexGuard<'_, Configs> {
        self.0.lock().expect("a panic ends the process")
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Certificates")
    }
}

/// Contents are compared, since a time says little of a file that is swapped by a link. They must be the same at two
/// looks in a row, so that files that are still being written are left alone.
fn reload(certificates: &Weak<Certificates>, files: &Tls, user: &str, authorities: &Authorities, first: Contents) {
    let (mut tried, mut seen, mut was_refused) = (Ok(first.clone()), Ok(first), false);
    while let Some(certificates) = certificates.upgrade() {
        let now = Contents::read(files);
        // A refusal may have been for another user's authorities, which can change too.
        if now == seen && (now != tried || was_refused) {
            let outcome = now.clone().map_err(anyhow::Error::msg).and_then(|it| it.configure(files, user, authorities));
            was_refused = outcome.is_err();
            match outcome {
                Ok(configs) => {
                    *certificates.configs() = configs;
                    tracing::info!("new certificates are in use for {user}");
                }
                Err(_) if now == tried => {}
                Err(error) => tracing::warn!("the old certificates stay in use for {user}: {error:#}"),
            }
            tried = now.clone();
        }
        seen = now;
        thread::sleep(LOOK_INTERVAL);
    }
}

impl Contents {
    fn read(files: &Tls) -> Result<Self, String> {
        let read = |path: &Path| read_file(path, "PEM file").map_err(|error| error.to_string());
        let truststore = files.truststore.as_deref().map(read).transpose()?.unwrap_or_default();
        Ok(Self { keystore: read(&files.keystore)?, key: read(&files.key)?, truststore })
    }

    /// The result must be put to use, since its authorities are claimed.
    fn configure(&self, files: &Tls, user: &str, authorities: &Authorities) -> Result<Configs> {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let chain = named(&files.keystore, pem::certificates(&self.keystore))?.into_iter().map(CertificateDer::from);
        let (certificate_file, key_file) = (files.keystore.display(), files.key.display());
        let key = PrivateKeyDer::try_from(named(&files.key, pem::private_key(&self.key))?);
        let key = key.map_err(|_| anyhow!("the key in {key_file} is damaged"))?;
        let identity = CertifiedKey::from_der(chain.collect(), key, &provider).with_context(|| {
            format!("the first certificate in {certificate_file} and the key in {key_file} are not a usable pair")
        })?;
        let identity = Arc::new(SingleCertAndKey::from(identity));

        let (mut roots, mut verifier) = (RootCertStore::empty(), WebPkiClientVerifier::no_client_auth());
        if let Some(path) = &files.truststore {
            for authority in named(path, pem::certificates(&self.truststore))? {
                roots
                    .add(authority.into())
                    .with_context(|| format!("a certificate in {} is unusable", path.display()))?;
            }
            let strict = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone());
            verifier = if files.requires_certificate { strict } else { strict.allow_unauthenticated() }.build()?;
        }

        let versions = files.versions.iter().map(|version| match version {
            TlsVersion::V12 => &version::TLS12,
            TlsVersion::V13 => &version::TLS13,
        });
        let versions: Vec<_> = versions.collect();
        let mut accepting = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(identity.clone());
        // Connections last long, and one that resumed a session would not have its certificate checked.
        (accepting.session_storage, accepting.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        let keys = roots.roots.iter().map(|root| root.subject_public_key_info.to_vec()).collect();
        let dialling = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots)
            .with_client_cert_resolver(identity);
        authorities.claim(user, keys)?;
        Ok(Configs { accepting: accepting.into(), dialling: dialling.into() })
    }
}

fn named<T>(path: &Path, parsed: Result<T, PemError>) -> Result<T> {
    parsed.map_err(|error| anyhow!("{} {error}", path.display()))
}
