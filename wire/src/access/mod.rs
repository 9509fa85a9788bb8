//! Users, ACLs and quotas: the tables of `schemas/access.fbs`, which documents their fields.

#[macro_use]
mod numbered;

mod acl;
mod entry;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::acl::*;
pub use self::entry::AccessEntry;
use crate::generated::access_generated as fb;
use crate::scram::{Credential, Mechanism};
use crate::secret::Secret;
use crate::{ErrorCode, Refusal};

/// Of a user, a client id, a principal or the resource of an ACL.
pub const MAX_NAME_BYTES: usize = 512;

numbered! {
    /// Which traffic a quota limits.
    pub struct Direction { PRODUCE = 1 "produce", FETCH = 2 "fetch", }
}

tables! {
    #[derive(Serialize, Deserialize)]
    pub struct UserCredential: UserCredentialArgs {
        user: String,
        mechanism: u8,
        verifier: Secret,
    }

    pub struct UserInfo: UserInfoArgs {
        user: String,
        mechanism: u8,
        iterations: u32,
    }

    #[derive(PartialOrd, Ord, Hash, Serialize, Deserialize)]
    pub struct QuotaEntity: QuotaEntityArgs {
        /// Empty for the default, as is `client_id`.
        user: Option<String>,
        client_id: Option<String>,
    }

    #[derive(Serialize, Deserialize)]
    pub struct Quota: QuotaArgs {
        entity: QuotaEntity,
        direction: Direction,
        bytes_per_second: u64,
    }

    pub struct AccessChange: AccessChangeArgs {
        remove: Vec<AccessEntry>,
        set: Vec<AccessEntry>,
    }

    pub struct DescribeAccessRequest: DescribeAccessRequestArgs {
        users: bool,
        quotas: bool,
        acls: Option<AclFilter>,
        catch_up_ms: u32,
    }

    pub struct DescribeAccessResponse: DescribeAccessResponseArgs {
        users: Vec<UserInfo>,
        quotas: Vec<Quota>,
        acls: Vec<Acl>,
    }

    pub struct IdentifyRequest: IdentifyRequestArgs {
        client_id: String,
    }

    pub struct IdentifyResponse: IdentifyResponseArgs {}
}

impl UserCredential {
    pub fn new(user: &str, credential: &Credential) -> Self {
        Self { verifier: Secret(credential.to_string()), ..Self::named(user, credential.mechanism) }
    }

    /// For a removal.
    pub fn named(user: &str, mechanism: Mechanism) -> Self {
        Self { user: user.to_owned(), mechanism: mechanism as u8, verifier: Secret::default() }
    }

    pub fn mechanism(&self) -> Result<Mechanism, Refusal> {
        let unknown = || format!("the mechanism {} is neither 1 (SCRAM-SHA-256) nor 2 (SCRAM-SHA-512)", self.mechanism);
        Mechanism::from_code(self.mechanism as i8)
            .ok_or_else(|| ErrorCode::UNSUPPORTED_SASL_MECHANISM.because(unknown()))
    }

    pub fn credential(&self) -> Result<Credential, Refusal> {
        let mechanism = self.mechanism()?;
        let parsed = self.verifier.0.parse().ok().filter(|parsed: &Credential| parsed.mechanism == mechanism);
        let (least, most) = crate::scram::ITERATIONS.into_inner();
        let rule = || format!("a credential has {least} to {most} iterations, a short salt, and {mechanism}'s keys");
        parsed
            .filter(|parsed| (1..=MAX_NAME_BYTES).contains(&parsed.salt.len()))
            .ok_or_else(|| ErrorCode::UNACCEPTABLE_CREDENTIAL.because(rule()))
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |what: &str, name: &String| match name.as_str() {
            "" => format!("the default {what}"),
            name => format!("{what} {name:?}"),
        };
        let (user, client) = (self.user.iter(), self.client_id.iter());
        let parts: Vec<_> = user.map(|name| part("user", name)).chain(client.map(|id| part("client id", id))).collect();
        f.write_str(&parts.join(" with "))
    }
}

impl AccessChange {
    pub fn setting(entries: impl IntoIterator<Item = AccessEntry>) -> Self {
        Self { set: entries.into_iter().collect(), remove: Vec::new() }
    }

    pub fn removing(entries: impl IntoIterator<Item = AccessEntry>) -> Self {
        Self { remove: entries.into_iter().collect(), set: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries().next().is_none()
    }

    pub fn entries(&self) -> impl Iterator<Item = &AccessEntry> {
        self.remove.iter().chain(&self.set)
    }

    pub fn check(&self) -> Result<(), Refusal> {
        self.entries().try_for_each(AccessEntry::check_key)?;
        self.set.iter().try_for_each(AccessEntry::check_value)
    }
}

/// The error is the cause alone, since its code depends on the request.
pub fn check_name(what: &str, name: &str) -> Result<(), String> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(format!("{what} has 1 to {MAX_NAME_BYTES} bytes, not {}", name.len()))
}
