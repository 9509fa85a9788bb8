//! Clients' requests to the control plane, each answered once and by its deadline.

use std::time::{Duration, Instant};

use millrace_wire::admin::AdminResponse;
use millrace_wire::client::QuorumWatchResponse;
use millrace_wire::common::check_topic_name;
use millrace_wire::controller::{Administer, Administered, CreateTopic, DeleteTopic, ToController, TopicAnswer};
use millrace_wire::{ErrorCode, Refusal, Revision, TopicId};

use super::browse;
use super::context::{Context, RESEND};
use super::errands::Errand;
use super::producer_ids::ProducerIds;
use super::types::Output;
use crate::broker::link::{ControlReply, ControlRequest, ControlResult};
use crate::broker::metadata::Metadata;
use crate::config::TopicSettings;
use crate::controller::nodes::{self, BadNode, TopicNode};
use crate::controller::{check_admin_request, check_new_topic};
use crate::quorum::RequestId;

const MAX_WAITING: usize = 4000;
/// Watches wait long, even for clients that have left, so they get only a share of the places.
const MAX_WAITING_FOR_A_WATCH: usize = 1000;

enum Stage {
    /// Waiting for the mirror to catch up, to find the id of the topic to delete.
    Resolving(RequestId, String),
    Forwarded {
        request: u64,
        message: ToController,
        send_at: Instant,
    },
    /// Done, and waiting for this broker's metadata to show it.
    Publishing {
        id: TopicId,
        present: bool,
    },
    Administered(AdminResponse),
    NeedsProducerId,
    Quorum(Errand),
    Reading(RequestId, String),
    Watching {
        path: String,
        after: Revision,
    },
    Finished(ControlResult),
}

impl Stage {
    fn forward(make: impl FnOnce(u64) -> ToController, context: &mut Context) -> Self {
        let request = context.random.u64(..);
        Self::Forwarded { request, message: make(request), send_at: context.now }
    }

    fn at_deadline(&self) -> ControlResult {
        let message = match *self {
            Self::Watching { after, .. } => {
                return Ok(ControlReply::QuorumWatch(QuorumWatchResponse { revision: after, ..Default::default() }));
            }
            Self::Forwarded { .. } | Self::Publishing { .. } | Self::Administered(_) => {
                "the controller did not answer in time, and may still carry out the request"
            }
            Self::Quorum(ref errand) => return Err(errand.at_deadline()),
            _ => "the quorum did not answer in time",
        };
        Err(ErrorCode::REQUEST_TIMED_OUT.because(format!("{message}: check that a majority of the voters is up")))
    }
}

struct Waiting {
    token: u64,
    deadline: Instant,
    stage: Stage,
}

#[derive(Default)]
pub struct Requests {
    waiting: Vec<Waiting>,
    producer_ids: ProducerIds,
}

impl Requests {
    pub fn accept(
        &mut self,
        token: u64,
        request: ControlRequest,
        mut deadline: Instant,
        defaults: &TopicSettings,
        context: &mut Context,
    ) {
        if let ControlRequest::QuorumWatch(watch) = &request {
            deadline = deadline.min(context.now + Duration::from_millis(watch.max_wait_ms.into()));
        }
        match self.begin(request, defaults, context) {
            Ok(stage) => self.waiting.push(Waiting { token, deadline, stage }),
            Err(refusal) => context.outputs.push_back(Output::Reply(token, Err(refusal))),
        }
    }

    fn begin(
        &self,
        request: ControlRequest,
        defaults: &TopicSettings,
        context: &mut Context,
    ) -> Result<Stage, Refusal> {
        let limit =
            if matches!(request, ControlRequest::QuorumWatch(_)) { MAX_WAITING_FOR_A_WATCH } else { MAX_WAITING };
        Ok(match request {
            ControlRequest::QuorumStatus => Stage::Finished(Ok(ControlReply::QuorumStatus(context.quorum.status()))),
            _ if self.waiting.len() >= limit => {
                let message = format!("{limit} requests are already waiting for the quorum: try again later");
                return Err(ErrorCode::THROTTLING_QUOTA_EXCEEDED.because(message));
            }
            ControlRequest::CreateTopic(topic) => {
                check_new_topic(&topic, defaults)?;
                Stage::forward(|request| CreateTopic { request, topic }.into(), context)
            }
            ControlRequest::DeleteTopic(name) => {
                check_topic_name(&name)?;
                Stage::Resolving(context.quorum.read_barrier(), name)
            }
            ControlRequest::DeleteTopicId(id) => Stage::forward(|request| DeleteTopic { request, id }.into(), context),
            ControlRequest::Admin(admin) => {
                check_admin_request(&admin)?;
                Stage::forward(|request| Administer { request, admin }.into(), context)
            }
            ControlRequest::Quorum(request) => Stage::Quorum(Errand::new(request, context)),
            ControlRequest::NewProducerId => Stage::NeedsProducerId,
            ControlRequest::QuorumRead(path) => {
                browse::check_path(&path)?;
                Stage::Reading(context.quorum.read_barrier(), path)
            }
            ControlRequest::QuorumWatch(watch) => {
                browse::check_path(&watch.path)?;
                Stage::Watching { path: watch.path, after: watch.after_revision }
            }
        })
    }

    pub fn handle_synced(&mut self, synced: RequestId, context: &mut Context) -> Result<(), BadNode> {
        for Waiting { stage, .. } in &mut self.waiting {
            let tree = context.quorum.tree();
            *stage = match stage {
                Stage::Reading(barrier, path) if *barrier == synced => {
                    Stage::Finished(browse::read(tree, path).map(ControlReply::QuorumRead))
                }
                Stage::Resolving(barrier, name) if *barrier == synced => {
                    match nodes::read(tree, &nodes::child(nodes::TOPICS, &name))? {
                        Some(TopicNode { topic_id: id, .. }) => {
                            Stage::forward(|request| DeleteTopic { request, id }.into(), context)
                        }
                        None => {
                            let message = format!("the topic {name:?} does not exist");
                            Stage::Finished(Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(message)))
                        }
                    }
                }
                _ => continue,
            };
        }
        Ok(())
    }

    pub fn handle_written(&mut self, request: RequestId, committed: bool) {
        self.producer_ids.handle_written(request, committed);
    }

    pub fn handle_answer(&mut self, answer: &TopicAnswer) {
        for Waiting { stage, .. } in &mut self.waiting {
            if let Stage::Forwarded { request, message, .. } = stage
                && *request == answer.request
            {
                *stage = if answer.code.is_ok() {
                    let present = matches!(message, ToController::CreateTopic(create) if !create.topic.validate_only);
                    Stage::Publishing { id: answer.id, present }
                } else {
                    Stage::Finished(Err(answer.code.because(&answer.message)))
                };
            }
        }
    }

    pub fn handle_administered(&mut self, answer: Administered) {
        let asked =
            |stage: &&mut Stage| matches!(stage, Stage::Forwarded { request, .. } if *request == answer.request);
        if let Some(stage) = self.waiting.iter_mut().map(|waiting| &mut waiting.stage).find(asked) {
            *stage = Stage::Administered(answer.response);
        }
    }

    /// Whether a change that a client has asked for is under way.
    pub fn has_changes(&self) -> bool {
        let changes = |stage: &Stage| {
            matches!(
                stage,
                Stage::Resolving(..) | Stage::Forwarded { .. } | Stage::Publishing { .. } | Stage::Administered(_)
            )
        };
        self.waiting.iter().any(|waiting| changes(&waiting.stage))
    }

    pub fn resend_now(&mut self, now: Instant) {
        for waiting in &mut self.waiting {
            if let Stage::Forwarded { send_at, .. } = &mut waiting.stage {
                *send_at = now;
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let next = |waiting: &Waiting| match waiting.stage {
            Stage::Forwarded { send_at, .. } => send_at.min(waiting.deadline),
            _ => waiting.deadline,
        };
        self.waiting.iter().map(next).min()
    }

    pub fn step(&mut self, metadata: &Metadata, context: &mut Context) -> Result<(), BadNode> {
        let mut outcome = Ok(());
        self.waiting.retain_mut(|Waiting { token, deadline, stage }| {
            // After a pause of this process the controller may have forgotten its answer, and would do the work again.
            if matches!(stage, Stage::Forwarded { .. }) && *deadline + RESEND <= context.now {
                *stage = Stage::Finished(stage.at_deadline());
            }
            let result = advance(stage, &mut self.producer_ids, metadata, context).unwrap_or_else(|error| {
                outcome = Err(error);
                None
            });
            let Some(result) = result.or_else(|| (*deadline <= context.now).then(|| stage.at_deadline())) else {
                return true;
            };
            context.outputs.push_back(Output::Reply(*token, result));
            false
        });
        outcome
    }
}

/// Does what is due for one request, and returns its answer if it has one.
fn advance(
    stage: &mut Stage,
    producer_ids: &mut ProducerIds,
    metadata: &Metadata,
    context: &mut Context,
) -> Result<Option<ControlResult>, BadNode> {
    let reply = match stage {
        Stage::Finished(result) => return Ok(Some(result.clone())),
        Stage::Forwarded { message, send_at, .. } if *send_at <= context.now => {
            *send_at = context.now + RESEND;
            context.tell_controller(message.clone());
            None
        }
        Stage::Publishing { id, present } => {
            (metadata.topics.contains_key(id) == *present).then_some(ControlReply::Topic(*id, metadata.revision))
        }
        Stage::Administered(response) => {
            (metadata.revision >= response.revision).then(|| ControlReply::Admin(std::mem::take(response)))
        }
        Stage::Quorum(errand) => return Ok(errand.advance(context)),
        Stage::NeedsProducerId => producer_ids.take(context)?.map(ControlReply::ProducerId),
        Stage::Watching { path, after } => {
            let changes = browse::changes(&context.quorum, path, *after);
            *after = context.quorum.tree().revision().max(*after);
            changes.map(ControlReply::QuorumWatch)
        }
        Stage::Forwarded { .. } | Stage::Resolving(..) | Stage::Reading(..) => None,
    };
    Ok(reply.map(Ok))
}
