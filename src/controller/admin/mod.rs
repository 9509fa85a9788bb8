//! Operators' requests. One write records the work and the answer, so a repeat changes nothing under any controller.
//!
//! That write only says what is wanted. The partition states follow through the usual checks, and the answer is given
//! when no check is left.

mod elect;
mod reassign;
mod settings;

use std::collections::BTreeMap;

use millrace_wire::access::{AccessChange, AccessEntry};
use millrace_wire::admin::{AdminRequest, AdminResult};
use millrace_wire::controller::Administer;
use millrace_wire::{ErrorCode, Refusal};

use super::cluster::Cluster;
use super::creation::Placer;
use super::nodes::{self, AnswerNode, BadNode};
use super::plan::Write;
use crate::quorum::{Op, Tree};

const MAX_ITEMS: usize = 10_000;
const MAX_REQUEST_BYTES: usize = 3 << 20;
/// The quorum takes 16 MiB at once, and changes to ISRs share the write.
const MAX_WRITE_BYTES: usize = 12 << 20;
/// A repeat follows its request closely, so only the latest answers are kept.
const MAX_ANSWERS: usize = 64;
const MAX_ANSWER_BYTES: usize = 1 << 20;

pub enum Progress {
    Done(Vec<AdminResult>),
    Write(Write),
    /// No answer yet: the sender repeats the request.
    Later,
}

/// The checks that need no knowledge of the cluster, so that any broker can make them.
pub fn check_admin_request(request: &AdminRequest) -> Result<(), Refusal> {
    let AdminRequest { reassign, elect, add_partitions, alter_settings, alter_access, resign_controller, .. } = request;
    let elected = elect.as_ref().map_or(0, |election| election.partitions.len().max(1));
    let counts = [
        reassign.len(),
        elected,
        add_partitions.len(),
        alter_settings.len(),
        alter_access.len(),
        (*resign_controller).into(),
    ];
    let items: usize = counts.iter().sum();
    let message = if counts.iter().filter(|&&count| count > 0).count() > 1 {
        "a request asks for one kind of change only".to_owned()
    } else if items > MAX_ITEMS {
        format!("the request has {items} items, and the limit is {MAX_ITEMS}: send it in parts")
    } else if size_of(request) > MAX_REQUEST_BYTES {
        format!("the request's names and values take more than {MAX_REQUEST_BYTES} bytes: send it in parts")
    } else {
        return Ok(());
    };
    Err(ErrorCode::INVALID_REQUEST.because(message))
}

fn size_of(request: &AdminRequest) -> usize {
    let moves = request.reassign.iter().map(|item| item.topic.len() + 4 * item.replicas.len());
    let elected = request.elect.iter().flat_map(|election| &election.partitions).map(|item| item.topic.len());
    let grown = request
        .add_partitions
        .iter()
        .map(|item| item.topic.len() + item.assignments.iter().map(|set| 4 + 4 * set.brokers.len()).sum::<usize>());
    let altered = request.alter_settings.iter().map(|item| {
        let edits = item.edits.iter().map(|edit| 4 + edit.name.len() + edit.value.len());
        item.topic.as_ref().map_or(0, String::len) + edits.sum::<usize>()
    });
    let access = request.alter_access.iter().flat_map(AccessChange::entries).map(AccessEntry::bytes);
    moves.chain(elected).chain(grown).chain(altered).chain(access).sum()
}

pub fn administer(cluster: &Cluster, tree: &Tree, asked: &Administer) -> Result<Progress, BadNode> {
    let Administer { request, admin } = asked;
    let path = nodes::child(nodes::ANSWERS, request);
    if let Some(answer) = nodes::read::<AnswerNode>(tree, &path)? {
        return Ok(match &admin.elect {
            Some(election) => elect::conclude(cluster, election, answer.into()),
            None => Progress::Done(answer.into()),
        });
    }

    let mut write = Write::default();
    let results = if let Some(election) = &admin.elect {
        elect::begin(cluster, tree, election, &mut write)?
    } else if admin.resign_controller {
        write.ops.push(nodes::delete(nodes::CONTROLLER.to_owned()));
        tracing::info!("asked to resign as the controller");
        vec![AdminResult::new("", -1, Ok(()))]
    } else if !admin.reassign.is_empty() {
        each(&admin.reassign, |it| (&it.topic, it.index), |item| reassign::begin(cluster, item, &mut write))
    } else if !admin.add_partitions.is_empty() {
        let mut placer = Placer::new(cluster, tree)?;
        each(&admin.add_partitions, |it| (&it.topic, -1), |item| placer.grow(item, &mut write))
    } else if !admin.alter_access.is_empty() {
        admin
            .alter_access
            .iter()
            .map(|change| AdminResult::new("", -1, cluster.access.alter(change, &mut write)))
            .collect()
    } else {
        let results = each(&admin.alter_settings, settings::subject, |item| settings::alter(cluster, item, &mut write));
        results.into_iter().map(|result| AdminResult { index: -1, ..result }).collect()
    };
    if admin.validate_only || write.ops.is_empty() {
        return Ok(Progress::Done(results));
    }
    forget_old_answers(tree, &mut write);
    write.ops.push(nodes::create(path, &AnswerNode::from(results.clone())));
    if write.ops.iter().map(stored_bytes).sum::<usize>() > MAX_WRITE_BYTES {
        return Ok(Progress::Done(results.into_iter().map(refuse_as_too_large).collect()));
    }
    Ok(Progress::Write(write))
}

fn stored_bytes(op: &Op) -> usize {
    match op {
        Op::Create { path, value, .. } | Op::Set { path, value, .. } => path.len() + value.len(),
        Op::Delete { path, .. } | Op::Check { path, .. } => path.len(),
    }
}

/// Or the write would fail again at each repeat of the request, and hold up the controller each time.
fn refuse_as_too_large(result: AdminResult) -> AdminResult {
    if !result.code.is_ok() {
        return result;
    }
    let message = "the request's changes and answers are too large to record at once: send it in parts";
    AdminResult::new(&result.topic, result.index, Err(ErrorCode::INVALID_REQUEST.because(message)))
}

/// Items about the same subject are all refused, as there is no telling which is meant.
fn each<'a, T>(
    items: &'a [T],
    subject: impl Fn(&'a T) -> (&'a str, i32),
    mut act: impl FnMut(&T) -> Result<(), Refusal>,
) -> Vec<AdminResult> {
    let mut counts = BTreeMap::<_, usize>::new();
    items.iter().for_each(|item| *counts.entry(subject(item)).or_default() += 1);
    let result = |item| {
        let (topic, index) = subject(item);
        let repeated = || Err(ErrorCode::INVALID_REQUEST.because("it is named more than once in the request"));
        AdminResult::new(topic, index, if counts[&(topic, index)] > 1 { repeated() } else { act(item) })
    };
    items.iter().map(result).collect()
}

fn forget_old_answers(tree: &Tree, write: &mut Write) {
    let mut answers: Vec<_> = tree.subtree(nodes::ANSWERS).collect();
    answers.sort_by_key(|(_, node)| std::cmp::Reverse(node.created));
    let mut bytes = 0;
    for (newer, (path, node)) in answers.into_iter().enumerate() {
        if newer + 1 >= MAX_ANSWERS || bytes > MAX_ANSWER_BYTES {
            write.ops.push(nodes::delete(path.to_owned()));
        }
        bytes += node.value.len();
    }
}
