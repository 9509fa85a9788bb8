//! The first user, for a cluster that nobody could otherwise log in to.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_wire::Revision;
use millrace_wire::access::{AccessChange, AccessEntry, UserCredential};
use millrace_wire::admin::{AdminRequest, AdminResult};
use millrace_wire::scram::{Credential, DEFAULT_ITERATIONS, Mechanism};

use crate::broker::ops::deadline_in;
use crate::broker::shard::Shard;
use crate::config::{Config, read_password};
use crate::runtime;

const TIMEOUT_MS: u32 = 5000;
const PAUSE: Duration = Duration::from_millis(500);

/// The controller makes this change once for each name, so it never brings back a user or an old password.
pub struct InitialUser(AccessChange);

impl InitialUser {
    /// Reads a file and hashes, so it is not for a shard.
    pub fn load(config: &Config) -> Result<Option<Self>> {
        let Some((user, file)) = &config.access.initial_user else { return Ok(None) };
        let password = std::fs::File::open(file).and_then(read_password).with_context(|| {
            let fix = "If the user exists by now, remove that setting and initial.user";
            format!("cannot use {}, the initial.user.password.file. {fix}", file.display())
        })?;
        let credentials = Mechanism::ALL.map(|mechanism| {
            AccessEntry::Credential(UserCredential::new(
                user,
                &Credential::new(mechanism, &password, DEFAULT_ITERATIONS),
            ))
        });
        Ok(Some(Self(AccessChange::setting(credentials.into_iter().chain([AccessEntry::Seeded(user.clone())])))))
    }

    pub async fn create(self, shard: Rc<Shard>) {
        shard.metadata_where(|revision| revision > Revision(0)).await;
        while !shard.has_loaded_users() {
            let mut change = self.0.clone();
            shard.metadata().access.add_decoy_key(&mut change);
            let request = AdminRequest { alter_access: vec![change], ..Default::default() };
            let response = shard.administer(request, deadline_in(TIMEOUT_MS)).await;
            let outcome = response.and_then(|response| response.results.iter().try_for_each(AdminResult::outcome));
            if let Err(refusal) = outcome {
                tracing::warn!("cannot create the initial user yet: {refusal}");
                runtime::sleep(PAUSE).await;
            }
        }
    }
}

impl Shard {
    /// Until then a right password could be refused, which clients take for final.
    pub async fn until_users_are_loaded(&self) {
        self.metadata_where(|_| self.has_loaded_users()).await;
    }

    fn has_loaded_users(&self) -> bool {
        let (metadata, initial) = (self.metadata(), &self.common.config.access.initial_user);
        metadata.revision > Revision(0)
            && initial.as_ref().is_none_or(|(user, _)| metadata.access.seeded.contains(user))
    }
}
