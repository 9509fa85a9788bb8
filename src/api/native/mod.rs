//! Millrace's own client protocol, as `docs/protocol.md` describes it.

mod connection;
mod requests;

use std::io;
use std::rc::Rc;
use std::time::Duration;

use millrace_wire::frame::{Greeting, Port};

use crate::broker::shard::Shard;
use crate::runtime;
use crate::runtime::net::Stream;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers a new connection's greeting, and moves it to the shard that it asks for.
pub async fn greet(shard: Rc<Shard>, stream: Stream) {
    let Ok(Ok(bytes)) = runtime::timeout(GREETING_TIMEOUT, stream.read_array()).await else { return };
    let greeting = Greeting::decode(Port::Client, &bytes);
    // A client with stale metadata may name a shard that is gone. Any other serves it too.
    let asked = greeting.as_ref().ok().and_then(|greeting| greeting.shard);
    let home = asked.filter(|&asked| asked < shard.common.router.shards()).unwrap_or(shard.index);
    // Even a refused client gets our greeting, from which it can tell its user what is wrong.
    let answered = stream.write_all(&Greeting::encode(Port::Client, Some(home))).await;
    match greeting.map_err(io::Error::other).and(answered) {
        Ok(()) => {
            shard.common.router.send(home, |shard| runtime::spawn(connection::serve(shard.clone(), stream))).await
        }
        Err(error) => tracing::warn!("closing the connection from {}: {error}", stream.peer_addr()),
    }
}
