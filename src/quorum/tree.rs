//! The tree of nodes and its atomic writes. Parents are implicit: a path exists while anything is at or under it.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::Revision;
use millrace_wire::quorum::{SessionId, SnapshotNode, TreeOp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub value: String,
    /// 0 when created, and one more with each `Set`.
    pub version: u64,
    pub created: Revision,
    /// The session with which an ephemeral node ends.
    pub owner: Option<SessionId>,
}

/// Each operation of a write sees the ones before it. With a `version`, the node must exist and have it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Op {
    /// Fails if the node exists.
    Create {
        path: String,
        value: String,
        ephemeral: bool,
    },
    /// Without a version, creates the node if it is missing.
    Set {
        path: String,
        value: String,
        version: Option<u64>,
    },
    /// Removes the node and everything under it. Without a version, it need not exist.
    Delete {
        path: String,
        version: Option<u64>,
    },
    Check {
        path: String,
        version: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OpError {
    #[error("the node exists")]
    Exists = 1,
    #[error("there is no such node")]
    NoNode = 2,
    #[error("the node has another version")]
    BadVersion = 3,
    #[error("a path starts with '/' and has no empty part")]
    BadPath = 4,
}

impl OpError {
    pub(super) fn from_code(code: u8) -> Option<Self> {
        [Self::Exists, Self::NoNode, Self::BadVersion, Self::BadPath].into_iter().find(|error| *error as u8 == code)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub revision: Revision,
    pub path: String,
    /// None if the node was deleted.
    pub node: Option<Node>,
}

const CREATE: u8 = 1;
const CREATE_EPHEMERAL: u8 = 2;
const SET: u8 = 3;
const DELETE: u8 = 4;
const CHECK: u8 = 5;

impl From<Op> for TreeOp {
    fn from(op: Op) -> Self {
        let (kind, path, value, version) = match op {
            Op::Create { path, value, ephemeral } => {
                (if ephemeral { CREATE_EPHEMERAL } else { CREATE }, path, value, None)
            }
            Op::Set { path, value, version } => (SET, path, value, version),
            Op::Delete { path, version } => (DELETE, path, String::new(), version),
            Op::Check { path, version } => (CHECK, path, String::new(), Some(version)),
        };
        Self { kind, path, value, conditional: version.is_some(), version: version.unwrap_or(0) }
    }
}

pub(super) fn is_known(op: &TreeOp) -> bool {
    (CREATE..=CHECK).contains(&op.kind)
}

/// Whether `path` is `root` or lies under it.
pub fn is_within(path: &str, root: &str) -> bool {
    path.strip_prefix(root.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree {
    nodes: BTreeMap<String, Node>,
    pub(super) revision: Revision,
}

impl Tree {
    /// Not every revision changes a node.
    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn get(&self, path: &str) -> Option<&Node> {
        self.nodes.get(path)
    }

    /// The names directly under `path`, sorted.
    pub fn children(&self, path: &str) -> Vec<&str> {
        let skipped = path.trim_end_matches('/').len() + 1;
        let names = self.subtree(path).filter_map(|(path, _)| path.get(skipped..)?.split('/').next());
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The node at `path` and all under it, with their full paths, sorted.
    pub fn subtree<'a>(&'a self, path: &str) -> impl Iterator<Item = (&'a str, &'a Node)> + use<'a> {
        let path = path.trim_end_matches('/');
        // '0' is the character after '/'.
        let under = self.nodes.range(format!("{path}/")..format!("{path}0"));
        self.nodes.get_key_value(path).into_iter().chain(under).map(|(path, node)| (path.as_str(), node))
    }

    /// Applies all of `ops` at the current revision, or none of them.
    pub(super) fn write(&mut self, ops: Vec<TreeOp>, session: SessionId) -> Result<Vec<Change>, (usize, OpError)> {
        let mut changes = Vec::new();
        let mut replaced = Vec::new();
        for (position, op) in ops.into_iter().enumerate() {
            match self.plan(op, session) {
                Ok(planned) => {
                    replaced.extend(planned.iter().map(|change| self.put(&change.path, change.node.clone())));
                    changes.extend(planned);
                }
                Err(error) => {
                    for (change, old) in changes.iter().zip(replaced).rev() {
                        self.put(&change.path, old);
                    }
                    return Err((position, error));
                }
            }
        }
        Ok(changes)
    }

    fn plan(&self, op: TreeOp, session: SessionId) -> Result<Vec<Change>, OpError> {
        if !op.path.starts_with('/') || op.path.split('/').skip(1).any(str::is_empty) {
            return Err(OpError::BadPath);
        }
        let old = self.get(&op.path);
        if op.conditional && old.ok_or(OpError::NoNode)?.version != op.version {
            return Err(OpError::BadVersion);
        }
        let revision = self.revision;
        let node = match (op.kind, old) {
            (CHECK, _) => return Ok(Vec::new()),
            (DELETE, _) => return Ok(self.subtree(&op.path).map(|(path, _)| self.deletion(path)).collect()),
            (SET, Some(old)) => Node { value: op.value, version: old.version.wrapping_add(1), ..*old },
            (_, Some(_)) => return Err(OpError::Exists),
            (kind, None) => {
                let owner = (kind == CREATE_EPHEMERAL).then_some(session);
                Node { value: op.value, version: 0, created: revision, owner }
            }
        };
        Ok(vec![Change { revision, path: op.path, node: Some(node) }])
    }

    fn deletion(&self, path: &str) -> Change {
        Change { revision: self.revision, path: path.to_owned(), node: None }
    }

    fn put(&mut self, path: &str, node: Option<Node>) -> Option<Node> {
        match node {
            Some(node) => self.nodes.insert(path.to_owned(), node),
            None => self.nodes.remove(path),
        }
    }

    pub(super) fn remove_ephemerals(&mut self, session: SessionId) -> Vec<Change> {
        let revision = self.revision;
        let removed = self.nodes.extract_if(.., |_, node| node.owner == Some(session));
        removed.map(|(path, _)| Change { revision, path, node: None }).collect()
    }

    pub(super) fn to_snapshot(&self) -> Vec<SnapshotNode> {
        let saved = |(path, node): (&String, &Node)| SnapshotNode {
            path: path.clone(),
            value: node.value.clone(),
            version: node.version,
            created: node.created,
            owner: node.owner.unwrap_or(SessionId::NONE),
        };
        self.nodes.iter().map(saved).collect()
    }

    pub(super) fn from_snapshot(nodes: Vec<SnapshotNode>, revision: Revision) -> Self {
        let loaded = |SnapshotNode { path, value, version, created, owner }| {
            (path, Node { value, version, created, owner: (owner != SessionId::NONE).then_some(owner) })
        };
        Self { nodes: nodes.into_iter().map(loaded).collect(), revision }
    }
}
