//! Whom a client trusts, and the certificate that it shows.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use millrace_wire::pem::{self, PemError};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::Error;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// Left to itself, rustls reads 4 KiB for each system call.
const BUFFER_BYTES: usize = 128 << 10;

/// A broker's certificate must be for the host at which it is dialled. Make one with `new`, or from any rustls config.
#[derive(Clone)]
pub struct Tls(pub Arc<ClientConfig>);

impl Tls {
    /// Reads PEM files. Without `authorities`, the system's are trusted. `identity` is the client's certificate and its
    /// key, which may be one file.
    pub fn new(authorities: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match authorities {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            let place = authorities.map_or("this system".into(), Path::to_string_lossy);
            return Err(Error::Invalid(format!("{place} has no usable certificate of an authority")));
        }
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
        let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().expect("ring has suites for each version");
        let builder = builder.with_root_certificates(roots);
        let Some((chain, key)) = identity else { return Ok(Self(builder.with_no_client_auth().into())) };
        let unusable = |cause: String| {
            let (chain, key) = (chain.display(), key.display());
            Error::Invalid(format!(
                "the first certificate in {chain} and the key in {key} are not a usable pair: {cause}"
            ))
        };
        let key = PrivateKeyDer::try_from(read(key, pem::private_key)?).map_err(|cause| unusable(cause.into()))?;
        let config = builder.with_client_auth_cert(certificates(chain)?, key);
        Ok(Self(config.map_err(|cause| unusable(cause.to_string()))?.into()))
    }

    pub(crate) async fn connect(&self, host: &str, stream: TcpStream) -> io::Result<TlsStream<BufReader<TcpStream>>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        let connecting = TlsConnector::from(self.0.clone())
            .connect_with(name, stream, |tls| tls.set_buffer_limit(Some(BUFFER_BYTES)));
        connecting.await.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                io::Error::other("the broker hung up on the TLS handshake: is that listener plain text?")
            }
            _ => error,
        })
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Tls")
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    Ok(read(path, pem::certificates)?.into_iter().map(CertificateDer::from).collect())
}

fn read<T>(path: &Path, parse: fn(&[u8]) -> Result<T, PemError>) -> Result<T, Error> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    read.map_err(|error| Error::Invalid(format!("cannot read {name}: {error}")))?;
    parse(&bytes).map_err(|error| Error::Invalid(format!("{name} {error}")))
}
