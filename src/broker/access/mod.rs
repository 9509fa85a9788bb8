//! Users, ACLs and quotas, as a broker's snapshot of the metadata holds them. `docs/security.md` has the rules.

mod acls;
mod initial;
mod meter;
mod quotas;

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::Revision;
use millrace_wire::access::{AccessChange, AccessEntry, UserCredential};
use millrace_wire::scram::{self, Credential, Mechanism};
use millrace_wire::secret::Secret;

pub use self::acls::{Acls, Identity, Resource};
pub use self::initial::InitialUser;
pub use self::meter::{Meter, Meters};
pub use self::quotas::{Limit, Quotas};

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub acls: Acls,
    pub quotas: Quotas,
    /// Of the latest change, so that a connection can tell when to look its quotas up again.
    pub revision: Revision,
    users: BTreeMap<String, BTreeMap<Mechanism, Credential>>,
    seeded: BTreeSet<String>,
    decoy_key: Secret,
}

impl Access {
    /// The controller has checked every entry.
    pub fn apply(&mut self, change: &AccessChange, revision: Revision) {
        self.revision = revision;
        for entry in &change.remove {
            match entry {
                AccessEntry::Acl(acl) => self.acls.remove(acl),
                AccessEntry::Credential(credential) => self.remove_credential(credential),
                AccessEntry::Quota(quota) => self.quotas.remove(quota),
                AccessEntry::Seeded(user) => _ = self.seeded.remove(user),
                AccessEntry::DecoyKey(_) => self.decoy_key = Secret::default(),
            }
        }
        for entry in &change.set {
            match entry {
                AccessEntry::Acl(acl) => self.acls.insert(acl),
                AccessEntry::Credential(given) => {
                    let keyed = given.credential().map(|credential| (credential.mechanism, credential));
                    self.users.entry(given.user.clone()).or_default().extend(keyed);
                }
                AccessEntry::Quota(quota) => self.quotas.insert(quota),
                AccessEntry::Seeded(user) => _ = self.seeded.insert(user.clone()),
                AccessEntry::DecoyKey(key) => self.decoy_key = key.clone(),
            }
        }
    }

    pub fn credential(&self, user: &str, mechanism: Mechanism) -> Option<&Credential> {
        self.users.get(user)?.get(&mechanism)
    }

    /// With their users, in order of name.
    pub fn credentials(&self) -> impl Iterator<Item = (&str, &Credential)> {
        self.users.iter().flat_map(|(user, held)| held.values().map(move |credential| (user.as_str(), credential)))
    }

    /// The same on every broker. It is empty until there is a user whose existence it could hide.
    pub fn decoy_key(&self) -> &[u8] {
        self.decoy_key.0.as_bytes()
    }

    /// Makes a change that stores the first credential store a decoy key too. The controller keeps only the first.
    pub fn add_decoy_key(&self, change: &mut AccessChange) {
        if self.decoy_key().is_empty() && change.set.iter().any(|entry| matches!(entry, AccessEntry::Credential(_))) {
            let key = scram::random_bytes::<32>().map(|byte| format!("{byte:02x}")).concat();
            change.set.push(AccessEntry::DecoyKey(Secret(key)));
        }
    }

    fn remove_credential(&mut self, credential: &UserCredential) {
        if let (Some(held), Ok(mechanism)) = (self.users.get_mut(&credential.user), credential.mechanism()) {
            held.remove(&mechanism);
            if held.is_empty() {
                self.users.remove(&credential.user);
            }
        }
    }
}
