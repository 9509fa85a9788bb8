//! Users, ACLs and quotas. Each entry is one node of the tree, and the controller passes them on to every broker.

use std::collections::BTreeMap;

use millrace_wire::access::{AccessChange, AccessEntry, UserCredential};
use millrace_wire::scram::Mechanism;
use millrace_wire::{ErrorCode, Refusal};
use ring::digest;

use super::nodes::{self, BadNode};
use super::plan::Write;
use crate::quorum::Tree;

/// Every broker holds them all, and is sent them all by each new controller.
const MAX_ENTRIES: usize = 50_000;

/// By path.
#[derive(Default)]
pub struct Entries(BTreeMap<String, AccessEntry>);

/// An entry as it now is, or as it was when it was removed.
#[derive(Clone, PartialEq)]
pub enum Edit {
    Set(AccessEntry),
    Removed(AccessEntry),
}

impl Entries {
    pub fn all(&self) -> AccessChange {
        AccessChange::setting(self.0.values().cloned())
    }

    /// Brings one up to date.
    pub fn read(&mut self, tree: &Tree, path: &str) -> Result<Option<Edit>, BadNode> {
        let Some(entry) = nodes::read::<AccessEntry>(tree, path)? else {
            return Ok(self.0.remove(path).map(Edit::Removed));
        };
        let checked = AccessChange::setting([entry.clone()]).check();
        checked.map_err(|refusal| BadNode { path: path.to_owned(), cause: refusal.message })?;
        self.0.insert(path.to_owned(), entry.clone());
        Ok(Some(Edit::Set(entry)))
    }

    /// Adds the whole change to `write`, or none of it.
    pub fn alter(&self, change: &AccessChange, write: &mut Write) -> Result<(), Refusal> {
        change.check()?;
        let is_credential = |entry: &&AccessEntry| matches!(entry, AccessEntry::Credential(_));
        if let Some(missing) = change.remove.iter().filter(is_credential).find(|entry| !self.has(entry)) {
            return Err(ErrorCode::RESOURCE_NOT_FOUND.because(format!("{missing} does not exist")));
        }
        let mut set: Vec<_> = change.set.iter().collect();
        if let Some(seeded @ AccessEntry::Seeded(user)) =
            change.set.iter().find(|it| matches!(it, AccessEntry::Seeded(_)))
        {
            let has_credential = |mechanism| self.has(&AccessEntry::Credential(UserCredential::named(user, mechanism)));
            if self.has(seeded) {
                return Ok(());
            } else if Mechanism::ALL.into_iter().any(has_credential) {
                set = vec![seeded];
            }
        } else if set.iter().any(|entry| !self.has(entry)) && self.0.len() + write.ops.len() + set.len() > MAX_ENTRIES {
            let cause = format!("a cluster has at most {MAX_ENTRIES} ACLs, credentials and quotas: use prefixed ACLs");
            return Err(ErrorCode::POLICY_VIOLATION.because(cause));
        }
        for entry in &change.remove {
            write.summaries.extend(self.has(entry).then(|| format!("removed {entry}")));
            write.ops.push(nodes::delete(path_of(entry)));
        }
        for entry in set.into_iter().filter(|entry| !(matches!(entry, AccessEntry::DecoyKey(_)) && self.has(entry))) {
            write.summaries.push(format!("set {entry}"));
            write.ops.push(nodes::set(path_of(entry), entry));
        }
        Ok(())
    }

    fn has(&self, entry: &AccessEntry) -> bool {
        self.0.contains_key(&path_of(entry))
    }
}

pub fn change_of(edits: impl Iterator<Item = Edit>) -> AccessChange {
    let mut change = AccessChange::default();
    edits.for_each(|edit| match edit {
        Edit::Set(entry) => change.set.push(entry),
        Edit::Removed(entry) => change.remove.push(entry),
    });
    change
}

/// Names can hold any character, so a node is named by a hash of what tells its entry from others. That is a format.
fn path_of(entry: &AccessEntry) -> String {
    use serde_json::json;
    let (parent, key) = match entry {
        AccessEntry::Acl(it) => (
            nodes::ACLS,
            json!([it.resource_type, it.name, it.pattern, it.principal, it.host, it.operation, it.permission]),
        ),
        AccessEntry::Credential(it) => (nodes::SECRETS, json!([it.user, it.mechanism])),
        AccessEntry::Quota(it) => (nodes::QUOTAS, json!([it.entity.user, it.entity.client_id, it.direction])),
        AccessEntry::Seeded(user) => (nodes::INITIAL_USERS, json!([user])),
        AccessEntry::DecoyKey(_) => return nodes::child(nodes::SECRETS, "decoy_key"),
    };
    let hash = digest::digest(&digest::SHA256, key.to_string().as_bytes());
    nodes::child(parent, hash.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

#[cfg(test)]
mod tests {
    use millrace_wire::access::{Acl, Operation, ResourceType};

    use super::*;
    use crate::quorum::Op;

    #[test]
    fn an_entry_keeps_its_path_and_its_json() {
        let entry = AccessEntry::Acl(Acl::allowing("ann", Operation::DESCRIBE_CONFIGS, ResourceType::TOPIC, "a/b"));
        let Op::Set { path, value, .. } = nodes::set(path_of(&entry), &entry) else { unreachable!() };
        assert_eq!(path, "/access/acls/5b11b658c76faea7113e5655899c2a9c");
        let json = r#"{"version":1,"acl":{"resource_type":"topic","name":"a/b","pattern":"literal","#.to_owned()
            + r#""principal":"User:ann","host":"*","operation":"describe-configs","permission":"allow"}}"#;
        assert_eq!(value, json);
    }
}
