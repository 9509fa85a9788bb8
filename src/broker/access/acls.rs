//! The ACLs, indexed by principal and by name, so that a decision reads only those that could apply.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound;
use std::{fmt, iter};

use millrace_wire::ErrorCode;
use millrace_wire::access::{Acl, CLUSTER_NAME, Operation, Pattern, Permission, ResourceType, WILDCARD};

const EVERYONE: &str = "User:*";

/// Who asks, and from where.
pub struct Identity {
    pub principal: String,
    /// In canonical form.
    pub address: IpAddr,
}

#[derive(Clone, Copy, Debug)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
    Cluster,
}

impl<'a> Resource<'a> {
    pub fn parts(self) -> (ResourceType, &'a str) {
        match self {
            Self::Topic(name) => (ResourceType::TOPIC, name),
            Self::Group(name) => (ResourceType::GROUP, name),
            Self::TransactionalId(name) => (ResourceType::TRANSACTIONAL_ID, name),
            Self::Cluster => (ResourceType::CLUSTER, CLUSTER_NAME),
        }
    }

    /// What a client is told that may not use it.
    pub fn denial(self) -> ErrorCode {
        match self {
            Self::Topic(_) => ErrorCode::TOPIC_AUTHORIZATION_FAILED,
            Self::Group(_) => ErrorCode::GROUP_AUTHORIZATION_FAILED,
            Self::TransactionalId(_) => ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
            Self::Cluster => ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            (ResourceType::CLUSTER, _) => f.write_str("the cluster"),
            (kind, name) => write!(f, "the {kind} {:?}", &name[..name.floor_char_boundary(260)]),
        }
    }
}

/// What an ACL says, without to whom and about what.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    operation: Operation,
    permission: Permission,
    host: String,
    /// None for every host.
    address: Option<IpAddr>,
}

impl Rule {
    fn of(acl: &Acl) -> Self {
        let address = acl.host.parse().ok().map(|address: IpAddr| address.to_canonical());
        Self { operation: acl.operation, permission: acl.permission, host: acl.host.clone(), address }
    }

    /// Only leave implies other leave. A denial is of its own operation alone.
    fn covers(&self, operation: Operation, address: IpAddr) -> bool {
        let implying: &[Operation] = match (self.permission, operation) {
            (Permission::ALLOW, Operation::DESCRIBE) => {
                &[Operation::READ, Operation::WRITE, Operation::DELETE, Operation::ALTER]
            }
            (Permission::ALLOW, Operation::DESCRIBE_CONFIGS) => &[Operation::ALTER_CONFIGS],
            _ => &[],
        };
        ([Operation::ALL, operation].contains(&self.operation) || implying.contains(&self.operation))
            && self.address.is_none_or(|host| host == address)
    }
}

/// A set for each literal name and each prefix. No set is empty.
#[derive(Clone, Debug)]
struct Names<T> {
    literal: BTreeMap<String, BTreeSet<T>>,
    prefixed: BTreeMap<String, BTreeSet<T>>,
}

impl<T> Default for Names<T> {
    fn default() -> Self {
        Self { literal: BTreeMap::new(), prefixed: BTreeMap::new() }
    }
}

impl<T: Ord> Names<T> {
    fn of(&mut self, acl: &Acl) -> &mut BTreeMap<String, BTreeSet<T>> {
        if acl.pattern == Pattern::PREFIXED { &mut self.prefixed } else { &mut self.literal }
    }

    fn insert(&mut self, acl: &Acl, item: T) {
        self.of(acl).entry(acl.name.clone()).or_default().insert(item);
    }

    /// Returns whether that has left the name without items.
    fn remove(&mut self, acl: &Acl, item: &T) -> bool {
        let names = self.of(acl);
        let emptied = names.get_mut(&acl.name).is_some_and(|items| items.remove(item) && items.is_empty());
        emptied && names.remove(&acl.name).is_some()
    }

    fn all(&self) -> impl Iterator<Item = (Pattern, &String, &T)> {
        let kinds = [(Pattern::LITERAL, &self.literal), (Pattern::PREFIXED, &self.prefixed)].into_iter();
        kinds.flat_map(|(pattern, names)| {
            names.iter().flat_map(move |(name, items)| items.iter().map(move |item| (pattern, name, item)))
        })
    }

    /// The items of `name`, of the wildcard, and of each prefix of `name`.
    fn matching<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a T> {
        // Any prefix that is still to be found sorts at or before the nearest key, so it is a prefix of that too.
        let mut rest = name;
        let prefixes = iter::from_fn(move || {
            while !rest.is_empty() {
                let bounds = (Bound::Unbounded, Bound::Included(rest));
                let (nearest, items) = self.prefixed.range::<str, _>(bounds).next_back()?;
                let shared = iter::zip(nearest.bytes(), rest.bytes()).take_while(|(one, other)| one == other).count();
                let is_prefix = shared == nearest.len();
                rest = &rest[..rest.floor_char_boundary(shared.saturating_sub(is_prefix.into()))];
                if is_prefix {
                    return Some(items);
                }
            }
            None
        });
        [name, WILDCARD].into_iter().filter_map(|name| self.literal.get(name)).chain(prefixes).flatten()
    }
}

/// The ACLs on resources of one type.
#[derive(Clone, Debug, Default)]
struct Section {
    rules: BTreeMap<String, Names<Rule>>,
    /// Who has rules for each name.
    principals: Names<String>,
}

impl Section {
    fn rules_for<'a>(&'a self, who: &'a Identity) -> impl Iterator<Item = &'a Names<Rule>> {
        [who.principal.as_str(), EVERYONE].into_iter().filter_map(|principal| self.rules.get(principal))
    }

    fn decide(&self, who: &Identity, operation: Operation, name: &str) -> Option<bool> {
        let mut is_allowed = false;
        let rules = self.rules_for(who).flat_map(|names| names.matching(name));
        for rule in rules.filter(|rule| rule.covers(operation, who.address)) {
            if rule.permission != Permission::ALLOW {
                return Some(false);
            }
            is_allowed = true;
        }
        (is_allowed || self.principals.matching(name).next().is_some()).then_some(is_allowed)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Acls(BTreeMap<ResourceType, Section>);

impl Acls {
    pub fn insert(&mut self, acl: &Acl) {
        let section = self.0.entry(acl.resource_type).or_default();
        section.rules.entry(acl.principal.clone()).or_default().insert(acl, Rule::of(acl));
        section.principals.insert(acl, acl.principal.clone());
    }

    pub fn remove(&mut self, acl: &Acl) {
        let Some(section) = self.0.get_mut(&acl.resource_type) else { return };
        let Some(names) = section.rules.get_mut(&acl.principal) else { return };
        if names.remove(acl, &Rule::of(acl)) {
            section.principals.remove(acl, &acl.principal);
        }
        if names.all().next().is_none() {
            section.rules.remove(&acl.principal);
        }
    }

    pub fn all(&self) -> Vec<Acl> {
        let mut acls = Vec::new();
        for (&resource_type, section) in &self.0 {
            for (principal, names) in &section.rules {
                acls.extend(names.all().map(|(pattern, name, rule)| Acl {
                    resource_type,
                    name: name.clone(),
                    pattern,
                    principal: principal.clone(),
                    host: rule.host.clone(),
                    operation: rule.operation,
                    permission: rule.permission,
                }));
            }
        }
        acls.sort_unstable();
        acls
    }

    /// None if the resource has no ACL at all, for anybody.
    pub fn decide(&self, who: &Identity, operation: Operation, resource: Resource) -> Option<bool> {
        let (kind, name) = resource.parts();
        self.0.get(&kind)?.decide(who, operation, name)
    }

    /// Whether there is a topic, existing or not, on which it is allowed. `otherwise` is for those without an ACL.
    pub fn allows_on_some_topic(&self, who: &Identity, operation: Operation, otherwise: bool) -> bool {
        let Some(section) = self.0.get(&ResourceType::TOPIC) else { return otherwise };
        let allows = |name: &str| section.decide(who, operation, name).unwrap_or(otherwise);
        // No topic has a NUL in its name, so that stands for the topics under a prefix that no other ACL names.
        let mut own =
            section.rules_for(who).flat_map(Names::all).filter(|(.., rule)| rule.covers(operation, who.address));
        allows("\0")
            || own.any(
                |(pattern, name, _)| {
                    if pattern == Pattern::PREFIXED { allows(&format!("{name}\0")) } else { allows(name) }
                },
            )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: Operation = Operation::READ;

    fn ann() -> Identity {
        Identity { principal: "User:ann".into(), address: [10, 0, 0, 1].into() }
    }

    /// A name that ends with `-` is a prefix.
    fn allow(user: &str, operation: Operation, name: &str) -> Acl {
        let pattern = if name.ends_with('-') { Pattern::PREFIXED } else { Pattern::LITERAL };
        Acl { pattern, ..Acl::allowing(user, operation, ResourceType::TOPIC, name) }
    }

    fn deny(user: &str, operation: Operation, name: &str) -> Acl {
        Acl { permission: Permission::DENY, ..allow(user, operation, name) }
    }

    fn indexed(list: &[Acl]) -> Acls {
        let mut acls = Acls::default();
        list.iter().for_each(|acl| acls.insert(acl));
        acls
    }

    fn decide(list: &[Acl], operation: Operation, topic: &str) -> Option<bool> {
        indexed(list).decide(&ann(), operation, Resource::Topic(topic))
    }

    #[test]
    fn a_denial_wins_however_general_it_is() {
        for denial in [deny("ann", READ, "a-b"), deny("*", READ, "a-"), deny("ann", Operation::ALL, "*")] {
            assert_eq!(decide(&[allow("ann", READ, "a-b"), denial], READ, "a-b"), Some(false));
        }
        assert_eq!(decide(&[allow("*", READ, "*"), deny("bob", READ, "a-b")], READ, "a-b"), Some(true));
    }

    #[test]
    fn leave_implies_describing_and_a_denial_implies_nothing() {
        assert_eq!(decide(&[allow("ann", READ, "t"), deny("ann", READ, "t")], Operation::DESCRIBE, "t"), Some(true));
        assert_eq!(
            decide(&[allow("ann", Operation::ALTER_CONFIGS, "t")], Operation::DESCRIBE_CONFIGS, "t"),
            Some(true)
        );
        assert_eq!(decide(&[allow("ann", Operation::CREATE, "t")], Operation::DESCRIBE, "t"), Some(false));
        assert_eq!(decide(&[allow("ann", Operation::DESCRIBE, "t")], READ, "t"), Some(false));
    }

    #[test]
    fn a_host_matches_in_any_spelling_of_its_address() {
        let from = |host: &str| decide(&[Acl { host: host.into(), ..allow("ann", READ, "t") }], READ, "t");
        assert_eq!(
            [from("10.0.0.1"), from("::ffff:10.0.0.1"), from("10.0.0.2")],
            [Some(true), Some(true), Some(false)]
        );
    }

    #[test]
    fn anybodys_acl_closes_a_resource_until_it_is_removed() {
        let (read, write) = (allow("bob", READ, "a-"), allow("bob", Operation::WRITE, "a-"));
        let mut acls = indexed(&[read.clone(), write.clone()]);
        assert_eq!(acls.decide(&ann(), READ, Resource::Group("a-b")), None);
        acls.remove(&read);
        assert_eq!(acls.decide(&ann(), READ, Resource::Topic("a-b")), Some(false));
        acls.remove(&write);
        assert_eq!((acls.decide(&ann(), READ, Resource::Topic("a-b")), acls.all()), (None, Vec::new()));
    }

    #[test]
    fn the_index_finds_the_prefixes_that_a_scan_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = || (0..random.usize(1..6)).map(|_| ['a', 'b', 'é', 'è'][random.usize(..4)]).collect::<String>();
        let (prefixes, mut names): (BTreeSet<_>, _) = ((0..200).map(|_| word()).collect(), Names::default());
        for name in &prefixes {
            names.insert(&Acl { name: name.clone(), pattern: Pattern::PREFIXED, ..Default::default() }, name.clone());
        }
        for name in (0..1000).map(|_| word()) {
            let scanned = prefixes.iter().rev().filter(|prefix| name.starts_with(*prefix));
            assert!(names.matching(&name).eq(scanned), "{name}");
        }
    }

    #[test]
    fn leave_on_some_topic_counts_only_if_no_denial_covers_it() {
        let some = |list: &[Acl], otherwise| indexed(list).allows_on_some_topic(&ann(), READ, otherwise);
        assert!(some(&[allow("ann", READ, "a-"), deny("ann", READ, "a-b")], false));
        assert!(!some(&[allow("ann", READ, "a-b-"), allow("ann", READ, "a-c"), deny("*", READ, "a-")], false));
        assert!(some(&[allow("bob", READ, "t")], true) && !some(&[allow("bob", READ, "*")], true));
    }
}
