//! What a broker's client listeners need for TLS and SASL: certificates, and threads for the slow arithmetic.

mod authorities;
mod certificates;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use self::authorities::{Authorities, PEERS};
pub use self::certificates::Certificates;
use crate::config::Config;
use crate::runtime::Workers;
use crate::runtime::net::Stream;

pub struct Doors {
    /// By the listener's name.
    certificates: BTreeMap<String, Arc<Certificates>>,
    pub authorities: Authorities,
    handshakes: Workers,
    /// For PLAIN's passwords. They are apart, so that guessing at passwords delays no handshake.
    pub hashing: Workers,
}

impl Doors {
    pub fn open(config: &Config, shards: u16) -> Result<Self> {
        let (mut certificates, authorities) = (BTreeMap::new(), Authorities::default());
        for (name, tls) in config.listeners.iter().filter_map(|it| Some((&it.name, it.tls.as_ref()?))) {
            let user = format!("the listener {name}");
            let loaded =
                Certificates::watch(tls, &user, &authorities).with_context(|| format!("cannot use TLS for {user}"))?;
            certificates.insert(name.clone(), loaded);
        }
        let threads = if certificates.is_empty() { 0 } else { usize::from(shards).div_ceil(2) };
        let (handshakes, hashing) =
            (Workers::start("tls", threads, false)?, Workers::start("passwords", threads, true)?);
        Ok(Self { certificates, authorities, handshakes, hashing })
    }

    /// Makes the TLS handshake, if the listener has TLS.
    pub async fn secure(&self, listener: &str, stream: &Stream) -> io::Result<()> {
        match self.certificates.get(listener) {
            // Boxed, or every connection would have room for it.
            Some(certificates) => Box::pin(certificates.accept(stream, &self.handshakes)).await,
            None => Ok(()),
        }
    }
}
