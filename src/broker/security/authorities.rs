//! Without a cluster secret, a certificate from the brokers' authorities is a broker's. So no listener may trust those.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};

/// Among the users of certificates. The others are listeners.
pub const PEERS: &str = "other brokers";

/// The authorities that each user has loaded. They are known by their public keys, which outlast a reissue.
#[derive(Clone, Debug, Default)]
pub struct Authorities(Arc<Mutex<BTreeMap<String, Keys>>>);

pub(super) type Keys = BTreeSet<Vec<u8>>;

impl Authorities {
    /// Replaces those of `user`, unless clients and brokers would then share one.
    pub(super) fn claim(&self, user: &str, keys: Keys) -> Result<()> {
        let mut loaded = self.0.lock().expect("a panic ends the process");
        let clashes = |other: &str, theirs: &Keys| (user == PEERS) != (other == PEERS) && !keys.is_disjoint(theirs);
        if let Some((other, _)) = loaded.iter().find(|(other, theirs)| clashes(other, theirs)) {
            bail!(
                "its truststore shares an authority with that for {other}, so a client could pass for a broker: set \
                 peer.ssl.truststore.location to one that signs only brokers' certificates, or set cluster.secret.file"
            );
        }
        loaded.insert(user.to_owned(), keys);
        Ok(())
    }
}
