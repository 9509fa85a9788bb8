//! The operations on users, ACLs and quotas.

use millrace_wire::access::*;
use millrace_wire::admin::AdminRequest;
use millrace_wire::scram::Credential;
use millrace_wire::{ErrorCode, Refusal, Revision};

use super::{Caller, Refused, Resource};
use crate::broker::ops::deadline_in;

impl Caller {
    pub async fn describe_access(&self, request: DescribeAccessRequest) -> Result<DescribeAccessResponse, Refusal> {
        let DescribeAccessRequest { users, quotas, acls, catch_up_ms } = request;
        if users || acls.is_some() || !quotas {
            self.check(Operation::DESCRIBE, Resource::Cluster)?;
        }
        if quotas {
            self.check(Operation::DESCRIBE_CONFIGS, Resource::Cluster)?;
        }
        acls.iter().try_for_each(|filter| self.check_acls_are_enforced().and(filter.check()))?;
        if catch_up_ms > 0 {
            // A request without changes is answered once this broker has all that the controller has.
            self.shard.administer(AdminRequest::default(), deadline_in(catch_up_ms)).await?;
        }
        let metadata = self.metadata();
        if metadata.revision == Revision(0) {
            return Err(ErrorCode::LEADER_NOT_AVAILABLE.because("this broker has not yet heard from a controller"));
        }
        let user = |(user, credential): (&str, &Credential)| UserInfo {
            user: user.to_owned(),
            mechanism: credential.mechanism as u8,
            iterations: credential.iterations,
        };
        let matching =
            |filter: AclFilter| metadata.access.acls.all().into_iter().filter(move |acl| filter.matches(acl));
        Ok(DescribeAccessResponse {
            users: if users { metadata.access.credentials().map(user).collect() } else { Vec::new() },
            quotas: if quotas { metadata.access.quotas.all() } else { Vec::new() },
            acls: acls.into_iter().flat_map(matching).collect(),
        })
    }

    /// Also readies the changes that are left for the controller.
    pub(super) fn screen_access(&self, changes: &mut Vec<AccessChange>) -> Result<Refused<AccessChange>, Refusal> {
        let refused = self.screen(changes, |change| {
            let mut needed = change.entries().map(operation_for).chain(change.is_empty().then_some(Operation::ALTER));
            needed.try_for_each(|operation| self.check(operation, Resource::Cluster))
        });
        for change in changes {
            change.entries().try_for_each(|entry| match entry {
                AccessEntry::Acl(_) => self.check_acls_are_enforced(),
                AccessEntry::Credential(_) | AccessEntry::Quota(_) => Ok(()),
                AccessEntry::Seeded(_) | AccessEntry::DecoyKey(_) => {
                    Err(ErrorCode::INVALID_REQUEST.because(format!("only a broker changes {entry}")))
                }
            })?;
            self.metadata().access.add_decoy_key(change);
        }
        Ok(refused)
    }

    /// Or an operator could believe in ACLs that nothing reads.
    fn check_acls_are_enforced(&self) -> Result<(), Refusal> {
        if self.shard.common.config.access.enforces_acls {
            return Ok(());
        }
        Err(ErrorCode::SECURITY_DISABLED
            .because("this broker has no ACLs: start it with authorizer.class.name=standard"))
    }
}

fn operation_for(entry: &AccessEntry) -> Operation {
    if matches!(entry, AccessEntry::Quota(_)) { Operation::ALTER_CONFIGS } else { Operation::ALTER }
}
