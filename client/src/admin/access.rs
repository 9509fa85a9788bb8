//! Users, ACLs and quotas. A change returns once the brokers have it.

use millrace_wire::ErrorCode;
use millrace_wire::access::*;
use millrace_wire::admin::{AdminRequest, AdminResult};
use millrace_wire::scram::{Credential, ITERATIONS, Mechanism};

use super::Admin;
use crate::Error;
use crate::cluster::BROKER_TIMEOUT_MS;

/// So many fit in a request, even with the longest names.
const ENTRIES_PER_REQUEST: usize = 2000;

impl Admin {
    /// One for each user and mechanism, in order of name.
    pub async fn users(&self) -> Result<Vec<UserInfo>, Error> {
        Ok(self.describe_access(DescribeAccessRequest { users: true, ..Default::default() }).await?.users)
    }

    /// Creates the user, or changes its password. The old one then works with no mechanism. The password is hashed
    /// here, and is not sent.
    pub async fn set_user(
        &self,
        user: &str,
        password: &str,
        mechanisms: &[Mechanism],
        iterations: u32,
    ) -> Result<(), Error> {
        if password.is_empty() || mechanisms.is_empty() || !ITERATIONS.contains(&iterations) {
            let (least, most) = ITERATIONS.into_inner();
            return Err(Error::Invalid(format!(
                "a user needs a password, a mechanism, and {least} to {most} iterations"
            )));
        }
        let hash = |&mechanism| UserCredential::new(user, &Credential::new(mechanism, password, iterations));
        let set = mechanisms.iter().map(hash).map(AccessEntry::Credential).collect();
        self.alter_access(AccessChange { remove: self.credentials_of(user, mechanisms).await?, set }).await
    }

    /// Its ACLs and quotas stay, as do the connections that it has open.
    pub async fn delete_user(&self, user: &str) -> Result<(), Error> {
        let credentials = self.credentials_of(user, &[]).await?;
        if credentials.is_empty() {
            return Err(ErrorCode::RESOURCE_NOT_FOUND.because(format!("there is no user named {user:?}")).into());
        }
        self.alter_access(AccessChange::removing(credentials)).await
    }

    pub async fn acls(&self, filter: AclFilter) -> Result<Vec<Acl>, Error> {
        Ok(self.describe_access(DescribeAccessRequest { acls: Some(filter), ..Default::default() }).await?.acls)
    }

    /// Up to 2,000 take effect together. One that exists already is no error.
    pub async fn create_acls(&self, acls: &[Acl]) -> Result<(), Error> {
        for acls in acls.chunks(ENTRIES_PER_REQUEST) {
            self.alter_access(AccessChange::setting(acls.iter().cloned().map(AccessEntry::Acl))).await?;
        }
        Ok(())
    }

    /// Returns the ones that any of the filters matched.
    pub async fn delete_acls(&self, filters: &[AclFilter]) -> Result<Vec<Acl>, Error> {
        filters.iter().try_for_each(AclFilter::check)?;
        let mut matched = self.acls(AclFilter::ANY).await?;
        matched.retain(|acl| filters.iter().any(|filter| filter.matches(acl)));
        for acls in matched.chunks(ENTRIES_PER_REQUEST) {
            self.alter_access(AccessChange::removing(acls.iter().cloned().map(AccessEntry::Acl))).await?;
        }
        Ok(matched)
    }

    pub async fn quotas(&self) -> Result<Vec<Quota>, Error> {
        Ok(self.describe_access(DescribeAccessRequest { quotas: true, ..Default::default() }).await?.quotas)
    }

    /// Rates are in bytes a second on each broker. None lifts a quota.
    pub async fn set_quotas(&self, entity: &QuotaEntity, rates: &[(Direction, Option<u64>)]) -> Result<(), Error> {
        let mut change = AccessChange::default();
        for &(direction, rate) in rates {
            let quota = Quota { entity: entity.clone(), direction, bytes_per_second: rate.unwrap_or(0) };
            if rate.is_some() { &mut change.set } else { &mut change.remove }.push(AccessEntry::Quota(quota));
        }
        self.alter_access(change).await
    }

    /// For a removal.
    async fn credentials_of(&self, user: &str, except: &[Mechanism]) -> Result<Vec<AccessEntry>, Error> {
        let held = self.users().await?.into_iter().filter(|it| it.user == user);
        let held = held.filter_map(|it| Mechanism::from_code(it.mechanism as i8)).filter(|it| !except.contains(it));
        Ok(held.map(|mechanism| AccessEntry::Credential(UserCredential::named(user, mechanism))).collect())
    }

    /// Shows every change that was complete before the call.
    async fn describe_access(&self, request: DescribeAccessRequest) -> Result<DescribeAccessResponse, Error> {
        self.cluster.ask(DescribeAccessRequest { catch_up_ms: BROKER_TIMEOUT_MS, ..request }).await
    }

    async fn alter_access(&self, change: AccessChange) -> Result<(), Error> {
        let request = AdminRequest { alter_access: vec![change], ..Default::default() };
        let response = self.administer(request, ErrorCode::RESOURCE_NOT_FOUND).await?;
        Ok(response.results.iter().try_for_each(AdminResult::outcome)?)
    }
}
