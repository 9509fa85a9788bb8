//! The client port. Each protocol decodes a request, calls the broker's operations, and encodes the answer.

mod native;

use std::rc::Rc;

use crate::broker::shard::Shard;
use crate::config::Config;
use crate::runtime::net::Stream;

/// Runs a broker until it is told to stop, or fails.
pub fn serve(config: Config) -> anyhow::Result<()> {
    crate::broker::run(config, accept)
}

fn accept(shard: &Rc<Shard>, stream: Stream) {
    crate::runtime::spawn(native::greet(shard.clone(), stream));
}
