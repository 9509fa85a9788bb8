//! What a client may do. Both protocols' request handlers hold a [`Caller`] and no `Shard`, so each operation that they
//! can reach is a method here, which applies its ACL rule and its quota. `docs/security.md` lists the rules.

mod access;
mod cluster;
mod groups;
mod quota;
mod records;
mod transactions;

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

pub use millrace_wire::access::Operation;
use millrace_wire::access::USER_PREFIX;
use millrace_wire::{Refusal, Revision};

use self::quota::Tenant;
pub use self::quota::{CLIENT_ID_BYTES, Prepaid};
pub use self::records::MAX_UNROUTED;
use super::access::Identity;
pub use super::access::Resource;
use super::metadata::Metadata;
use super::shard::Shard;
use crate::config::Config;

/// The user of a connection that has not authenticated.
pub const ANONYMOUS: &str = "ANONYMOUS";

/// One for each client connection.
pub struct Caller {
    shard: Rc<Shard>,
    listener: Arc<str>,
    identity: Identity,
    /// False without ACLs, and for a super user.
    is_restricted: bool,
    has_been_denied: Cell<bool>,
    /// How many of its idempotent batches were for partitions that this broker did not know.
    unrouted: Cell<usize>,
    tenant: RefCell<Tenant>,
}

impl Caller {
    pub fn new(shard: Rc<Shard>, listener: Arc<str>, address: IpAddr, user: &str) -> Rc<Self> {
        let (principal, settings) = (format!("{USER_PREFIX}{user}"), &shard.common.config.access);
        let is_restricted = settings.enforces_acls && !settings.super_users.contains(&principal);
        let identity = Identity { principal, address: address.to_canonical() };
        let (has_been_denied, unrouted, tenant) = Default::default();
        Rc::new(Self { shard, listener, identity, is_restricted, has_been_denied, unrouted, tenant })
    }

    /// The name of the one that the client came in on.
    pub fn listener(&self) -> &str {
        &self.listener
    }

    pub fn config(&self) -> Arc<Config> {
        self.shard.config()
    }

    /// For what any client may know, and for translating between the names and ids that a request gave.
    pub fn metadata(&self) -> Arc<Metadata> {
        self.shard.metadata()
    }

    /// False until the ACLs have arrived. Everything would be denied, and clients take a denial for final.
    pub fn can_be_judged(&self) -> bool {
        !self.is_restricted || self.metadata().revision > Revision(0)
    }

    pub async fn until_it_can_be_judged(&self) {
        self.shard.metadata_where(|_| self.can_be_judged()).await;
    }

    /// For choosing what to show. `check` is for what was asked for.
    pub fn may(&self, operation: Operation, resource: Resource) -> bool {
        if !self.is_restricted {
            return true;
        }
        let (metadata, otherwise) = (self.metadata(), self.shard.common.config.access.allows_without_acl);
        metadata.revision > Revision(0)
            && metadata.access.acls.decide(&self.identity, operation, resource).unwrap_or(otherwise)
    }

    pub fn check(&self, operation: Operation, resource: Resource) -> Result<(), Refusal> {
        if self.may(operation, resource) { Ok(()) } else { Err(self.deny(operation, resource)) }
    }

    /// A bit for each operation that it may do, as Kafka's responses have them.
    pub fn operations(&self, resource: Resource) -> i32 {
        let allowed = resource.parts().0.operations().iter().filter(|&&operation| self.may(operation, resource));
        allowed.map(|operation| 1 << operation.0).sum()
    }

    fn deny(&self, operation: Operation, resource: Resource) -> Refusal {
        let Identity { principal, address } = &self.identity;
        let cause = format!("{principal} at {address} is not allowed the operation {operation} on {resource}");
        self.shard.count(|counters| counters.denials += 1);
        // Clients repeat themselves, and Kafka's protocol seldom carries the reason.
        if self.has_been_denied.replace(true) {
            tracing::debug!("{cause}");
        } else {
            tracing::info!("{cause}");
        }
        resource.denial().because(cause)
    }

    /// Takes out the items that `check` refuses.
    fn screen<T>(&self, items: &mut Vec<T>, check: impl Fn(&T) -> Result<(), Refusal>) -> Refused<T> {
        let mut refused = Vec::new();
        if self.is_restricted {
            for (position, item) in std::mem::take(items).into_iter().enumerate() {
                match check(&item) {
                    Ok(()) => items.push(item),
                    Err(refusal) => refused.push((position, (item, refusal))),
                }
            }
        }
        Placed(refused)
    }
}

type Refused<T> = Placed<(T, Refusal)>;

/// What stands for the items that a request has lost, with their positions in it.
struct Placed<R>(Vec<(usize, R)>);

impl<T> Refused<T> {
    fn answer<R>(self, mut answer: impl FnMut(T, Refusal) -> R) -> Placed<R> {
        Placed(self.0.into_iter().map(|(position, (item, refusal))| (position, answer(item, refusal))).collect())
    }
}

impl<R> Placed<R> {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Puts them back among the answers to the rest.
    fn among(self, others: Vec<R>) -> Vec<R> {
        if self.is_empty() {
            return others;
        }
        let (mut all, mut others) = (Vec::new(), others.into_iter());
        for (position, answer) in self.0 {
            all.extend(others.by_ref().take(position.saturating_sub(all.len())));
            all.push(answer);
        }
        all.extend(others);
        all
    }
}
