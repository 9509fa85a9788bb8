//! Kafka's ACLs, and the filters that find them.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::check_name;
use crate::generated::access_generated as fb;
use crate::{ErrorCode, Refusal};

/// As a literal name, a host or the name in a principal: all of them.
pub const WILDCARD: &str = "*";
/// The one resource of the type `CLUSTER`.
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// What every principal begins with.
pub const USER_PREFIX: &str = "User:";

numbered! {
    pub struct ResourceType {
        ANY = 1 "any",
        TOPIC = 2 "topic",
        GROUP = 3 "group",
        CLUSTER = 4 "cluster",
        TRANSACTIONAL_ID = 5 "transactional-id",
        DELEGATION_TOKEN = 6 "delegation-token",
        USER = 7 "user",
    }

    pub struct Pattern { ANY = 1 "any", MATCH = 2 "match", LITERAL = 3 "literal", PREFIXED = 4 "prefixed", }

    pub struct Operation {
        ANY = 1 "any",
        ALL = 2 "all",
        READ = 3 "read",
        WRITE = 4 "write",
        CREATE = 5 "create",
        DELETE = 6 "delete",
        ALTER = 7 "alter",
        DESCRIBE = 8 "describe",
        CLUSTER_ACTION = 9 "cluster-action",
        DESCRIBE_CONFIGS = 10 "describe-configs",
        ALTER_CONFIGS = 11 "alter-configs",
        IDEMPOTENT_WRITE = 12 "idempotent-write",
        CREATE_TOKENS = 13 "create-tokens",
        DESCRIBE_TOKENS = 14 "describe-tokens",
        TWO_PHASE_COMMIT = 15 "two-phase-commit",
    }

    pub struct Permission { ANY = 1 "any", DENY = 2 "deny", ALLOW = 3 "allow", }
}

tables! {
    #[derive(PartialOrd, Ord, Serialize, Deserialize)]
    pub struct Acl: AclArgs {
        resource_type: ResourceType,
        name: String,
        pattern: Pattern,
        principal: String,
        host: String,
        operation: Operation,
        permission: Permission,
    }

    pub struct AclFilter: AclFilterArgs {
        resource_type: ResourceType,
        name: Option<String>,
        pattern: Pattern,
        principal: Option<String>,
        host: Option<String>,
        operation: Operation,
        permission: Permission,
    }
}

impl ResourceType {
    /// Those that some request needs on a resource of this type.
    pub fn operations(self) -> &'static [Operation] {
        use Operation as O;
        match self {
            Self::TOPIC => {
                &[O::READ, O::WRITE, O::CREATE, O::DELETE, O::ALTER, O::DESCRIBE, O::DESCRIBE_CONFIGS, O::ALTER_CONFIGS]
            }
            Self::GROUP => &[O::READ, O::DELETE, O::DESCRIBE],
            Self::CLUSTER => &[
                O::CREATE,
                O::DELETE,
                O::ALTER,
                O::DESCRIBE,
                O::CLUSTER_ACTION,
                O::DESCRIBE_CONFIGS,
                O::ALTER_CONFIGS,
                O::IDEMPOTENT_WRITE,
            ],
            Self::TRANSACTIONAL_ID => &[O::WRITE, O::DESCRIBE],
            _ => &[],
        }
    }
}

impl Acl {
    /// From every host.
    pub fn allowing(user: &str, operation: Operation, resource_type: ResourceType, name: &str) -> Self {
        Self {
            resource_type,
            name: name.to_owned(),
            pattern: Pattern::LITERAL,
            principal: format!("{USER_PREFIX}{user}"),
            host: WILDCARD.to_owned(),
            operation,
            permission: Permission::ALLOW,
        }
    }

    /// The error is the cause. An ACL that could never match is refused, or a mistyped denial would go unnoticed.
    pub(super) fn check(&self) -> Result<(), String> {
        let Self { resource_type, name, pattern, principal, host, operation, permission } = self;
        check_name("the name in an ACL", name)?;
        check_name("a principal", principal)?;
        let is_particular = |name: Option<&str>| !matches!(name, None | Some("any" | "match"));
        let fault = if ![resource_type.name(), pattern.name(), operation.name(), permission.name()]
            .into_iter()
            .all(is_particular)
        {
            format!("an ACL cannot be to {permission} {operation} on a {pattern} {resource_type}")
        } else if *resource_type == ResourceType::CLUSTER && name != CLUSTER_NAME {
            format!("the cluster's name in an ACL is {CLUSTER_NAME}")
        } else if principal.strip_prefix(USER_PREFIX).is_none_or(str::is_empty) {
            format!("write the principal {principal:?} as {USER_PREFIX}NAME")
        } else if host != WILDCARD && host.parse::<IpAddr>().is_err() {
            format!("the host in an ACL is an IP address or {WILDCARD}")
        } else {
            return Ok(());
        };
        Err(fault)
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource_type, name, pattern, principal, host, operation, permission } = self;
        write!(f, "{permission} {principal:?} from {host} to {operation} the {pattern} {resource_type} {name:?}")
    }
}

impl AclFilter {
    pub const ANY: Self = Self {
        resource_type: ResourceType::ANY,
        name: None,
        pattern: Pattern::ANY,
        principal: None,
        host: None,
        operation: Operation::ANY,
        permission: Permission::ANY,
    };

    pub fn check(&self) -> Result<(), Refusal> {
        let Self { resource_type, pattern, operation, permission, .. } = self;
        if [resource_type.name(), pattern.name(), operation.name(), permission.name()].contains(&None) {
            let cause = "the filter has an unknown resource type, pattern, operation or permission";
            return Err(ErrorCode::INVALID_REQUEST.because(cause));
        }
        Ok(())
    }

    pub fn matches(&self, acl: &Acl) -> bool {
        let same = |wanted: &Option<String>, found: &String| wanted.as_ref().is_none_or(|wanted| wanted == found);
        let names_match = match (self.pattern, &self.name) {
            (Pattern::MATCH, None) => true,
            (Pattern::MATCH, Some(name)) if acl.pattern == Pattern::PREFIXED => name.starts_with(&acl.name),
            (Pattern::MATCH, Some(name)) => acl.name == *name || acl.name == WILDCARD,
            (pattern, name) => [Pattern::ANY, acl.pattern].contains(&pattern) && same(name, &acl.name),
        };
        names_match
            && [ResourceType::ANY, acl.resource_type].contains(&self.resource_type)
            && [Operation::ANY, acl.operation].contains(&self.operation)
            && [Permission::ANY, acl.permission].contains(&self.permission)
            && same(&self.principal, &acl.principal)
            && same(&self.host, &acl.host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(name: &str, pattern: Pattern) -> Acl {
        Acl { pattern, ..Acl::allowing("ann", Operation::READ, ResourceType::TOPIC, name) }
    }

    #[test]
    fn a_filter_finds_names_as_written_or_all_that_apply_to_one() {
        let (literal, prefixed) = (Pattern::LITERAL, Pattern::PREFIXED);
        let acls = [reading("ab", literal), reading("*", literal), reading("a", prefixed), reading("ab", prefixed)];
        let found = |pattern, name: &str| {
            let filter = AclFilter { pattern, name: Some(name.to_owned()), ..AclFilter::ANY };
            acls.each_ref().map(|acl| u8::from(filter.matches(acl)))
        };
        assert_eq!(found(literal, "ab"), [1, 0, 0, 0]);
        assert_eq!(found(Pattern::ANY, "ab"), [1, 0, 0, 1]);
        assert_eq!(found(Pattern::MATCH, "ab"), [1, 1, 1, 1]);
        assert_eq!(found(Pattern::MATCH, "ac"), [0, 1, 1, 0]);
        assert!(!AclFilter { principal: Some("User:*".into()), ..AclFilter::ANY }.matches(&acls[0]));
    }

    #[test]
    fn an_acl_that_could_never_match_is_refused() {
        let good = reading("a", Pattern::LITERAL);
        assert_eq!(Acl { host: "::1".into(), ..good.clone() }.check(), Ok(()));
        for bad in [
            Acl { host: "localhost".into(), ..good.clone() },
            Acl { principal: "user:ann".into(), ..good.clone() },
            Acl { resource_type: ResourceType::CLUSTER, ..good.clone() },
            Acl { operation: Operation::ANY, ..good.clone() },
            Acl { permission: Permission(9), ..good.clone() },
            reading("a", Pattern::MATCH),
            reading("", Pattern::PREFIXED),
        ] {
            assert!(bad.check().is_err(), "{bad}");
        }
    }
}
