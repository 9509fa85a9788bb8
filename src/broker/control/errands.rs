//! Clients' requests about the quorum itself. Each waits until the mirror is current, and is then decided on it.

use std::time::Instant;

use millrace_wire::client::{QuorumExportResponse, QuorumRole};
use millrace_wire::{BrokerId, ErrorCode, Refusal};

use super::context::{Context, RESEND};
use crate::broker::link::{ControlReply, ControlResult, QuorumRequest};
use crate::controller::nodes;
use crate::quorum::RequestId;

/// It must fit in one response.
const MAX_EXPORT_BYTES: usize = 60 << 20;

pub struct Errand {
    request: QuorumRequest,
    barrier: RequestId,
    /// Set once the request has been found to call for a change. Heartbeats bring the steps that repeat it.
    send_at: Option<Instant>,
    /// The mirror has shown the change under way.
    begun: bool,
}

impl Errand {
    pub fn new(request: QuorumRequest, context: &mut Context) -> Self {
        if request == QuorumRequest::Describe {
            context.quorum.ask_progress();
        }
        Self { request, barrier: context.quorum.read_barrier(), send_at: None, begun: false }
    }

    /// Does what is due, and returns the answer if there is one.
    pub fn advance(&mut self, context: &mut Context) -> Option<ControlResult> {
        if !context.quorum.is_synced(self.barrier) {
            return None;
        }
        match self.request {
            QuorumRequest::ChangeVoter { broker, add } => match self.change_voter(broker, add, context) {
                Ok(done) => done.then(|| Ok(ControlReply::QuorumStatus(context.quorum.status()))),
                Err(refusal) => Some(Err(refusal)),
            },
            QuorumRequest::Describe => {
                let mut status = context.quorum.status();
                status.brokers.iter_mut().for_each(|it| it.revision = context.quorum.progress(it.broker));
                Some(Ok(ControlReply::QuorumStatus(status)))
            }
            QuorumRequest::Export => Some(export(context)),
        }
    }

    /// Returns whether the change is complete. One that is under way already is waited for.
    fn change_voter(&mut self, broker: BrokerId, add: bool, context: &mut Context) -> Result<bool, Refusal> {
        let (halfway, goal) =
            if add { (QuorumRole::JOINING, QuorumRole::VOTER) } else { (QuorumRole::LEAVING, QuorumRole::OBSERVER) };
        let role = context.quorum.role(broker);
        if role == goal && self.send_at.is_some() {
            return Ok(true);
        }
        if role == halfway {
            self.send_at = Some(context.now);
            self.begun = true;
        } else if self.begun {
            let message = format!("the change to broker {broker} as a voter was undone by another request");
            return Err(ErrorCode::INVALID_REQUEST.because(message));
        } else if self.send_at.is_none_or(|at| at <= context.now) {
            self.send_at = Some(context.now + RESEND);
            context.quorum.change_voters(broker, add)?;
        }
        Ok(false)
    }

    pub fn at_deadline(&self) -> Refusal {
        ErrorCode::REQUEST_TIMED_OUT.because(match self.request {
            QuorumRequest::ChangeVoter { broker, .. } if self.begun => {
                format!(
                    "the change to broker {broker} as a voter is recorded, and goes on: see `millrace quorum status`"
                )
            }
            _ => "the quorum did not answer in time: check that a majority of the voters is up".to_owned(),
        })
    }
}

fn export(context: &Context) -> ControlResult {
    let contents = context.quorum.export(nodes::SECRETS);
    if contents.len() > MAX_EXPORT_BYTES {
        let message =
            format!("the quorum's state has {} bytes, and an export {MAX_EXPORT_BYTES} at most", contents.len());
        return Err(ErrorCode::MESSAGE_TOO_LARGE.because(message));
    }
    let revision = context.quorum.tree().revision();
    Ok(ControlReply::QuorumExport(QuorumExportResponse { revision, contents: contents.into() }))
}
