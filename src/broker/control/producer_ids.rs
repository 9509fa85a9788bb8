//! Producer ids, taken from the quorum a block at a time. What is left of a block when a process ends is never used.

use std::ops::Range;

use millrace_wire::ProducerId;

use super::context::Context;
use crate::controller::nodes::{self, BadNode, CountNode};
use crate::quorum::RequestId;

const BLOCK: u64 = 1000;

#[derive(Default)]
pub struct ProducerIds {
    free: Range<u64>,
    claiming: Option<(RequestId, Range<u64>)>,
}

impl ProducerIds {
    /// None while a block is being claimed.
    pub fn take(&mut self, context: &mut Context) -> Result<Option<ProducerId>, BadNode> {
        let id = self.free.next();
        if id.is_none() && self.claiming.is_none() && context.can_write() {
            let tree = context.quorum.tree();
            let start = nodes::read::<CountNode>(tree, nodes::PRODUCER_IDS)?.unwrap_or_default().count;
            let op = nodes::replace(tree, nodes::PRODUCER_IDS, &CountNode { count: start + BLOCK });
            self.claiming = Some((context.quorum.write(vec![op]), start..start + BLOCK));
        }
        Ok(id.map(|id| ProducerId(id as i64)))
    }

    pub fn handle_written(&mut self, request: RequestId, committed: bool) {
        if let Some((_, block)) = self.claiming.take_if(|(claim, _)| *claim == request)
            && committed
        {
            self.free = block;
        }
    }
}
