//! Answers to clients that read or watch the quorum's tree.

use millrace_wire::client::{NodeChange, QuorumReadResponse, QuorumWatchResponse};
use millrace_wire::{ErrorCode, Refusal, Revision};

use crate::controller::nodes;
use crate::quorum::{Change, Node, Quorum, Tree, is_within};

/// Every value that a client sees passes through here.
fn shown(path: &str, node: &Node) -> String {
    if is_within(path, nodes::SECRETS) { r#"{"hidden":true}"#.to_owned() } else { node.value.clone() }
}

pub fn check_path(path: &str) -> Result<(), Refusal> {
    const MAX_BYTES: usize = 1024;
    if path.starts_with('/') && path.len() <= MAX_BYTES {
        return Ok(());
    }
    let message = format!("a quorum path starts with '/' and has at most {MAX_BYTES} bytes, like /brokers/ids");
    Err(ErrorCode::INVALID_REQUEST.because(message))
}

pub fn read(tree: &Tree, path: &str) -> Result<QuorumReadResponse, Refusal> {
    let trimmed = path.trim_end_matches('/');
    let (node, children) = (tree.get(trimmed), tree.children(trimmed));
    if node.is_none() && children.is_empty() && !trimmed.is_empty() {
        return Err(ErrorCode::RESOURCE_NOT_FOUND.because(format!("the quorum has no node {path}")));
    }
    Ok(QuorumReadResponse {
        revision: tree.revision(),
        value: node.map(|node| shown(trimmed, node)),
        version: node.map_or(0, |node| node.version),
        ephemeral: node.is_some_and(|node| node.owner.is_some()),
        children: children.into_iter().map(str::to_owned).collect(),
    })
}

/// What has happened at or under `path` after a revision, unless that is nothing.
pub fn changes(quorum: &Quorum, path: &str, after: Revision) -> Option<QuorumWatchResponse> {
    let revision = quorum.tree().revision();
    if revision <= after {
        return None;
    }
    let known = if after == Revision(0) { None } else { quorum.changes_since(path, after) };
    let Some(known) = known else {
        let nodes = quorum.tree().subtree(path);
        let changes =
            nodes.map(|(path, node)| NodeChange { revision, path: path.into(), value: Some(shown(path, node)) });
        return Some(QuorumWatchResponse { revision, snapshot: true, changes: changes.collect() });
    };
    let describe =
        |Change { revision, path, node }| NodeChange { revision, value: node.map(|node| shown(&path, &node)), path };
    let changes: Vec<_> = known.into_iter().map(describe).collect();
    (!changes.is_empty()).then_some(QuorumWatchResponse { revision, snapshot: false, changes })
}
