//! The client port. Each protocol decodes a request, calls the broker's operations, and encodes the answer.

mod admission;
mod connection;
mod kafka;
mod login;
mod native;
mod stalls;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use self::connection::invalid;
use self::login::Login;
use crate::broker::shard::Shard;
use crate::config::Config;
use crate::runtime;
use crate::runtime::net::Stream;

/// Some Kafka clients connect long before they have anything to say. This is Kafka's `connections.max.idle.ms`.
const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(600);
/// A broker that knows nothing of its cluster can only mislead a client, which does better to try another.
const FIRST_METADATA_WAIT: Duration = Duration::from_secs(2);

/// Runs a broker until it is told to stop, or fails.
pub fn serve(config: Config) -> anyhow::Result<()> {
    crate::broker::run(config, accept)
}

fn accept(shard: &Rc<Shard>, stream: Stream, listener: Arc<str>) {
    let shard = shard.clone();
    runtime::spawn(async move {
        if let Err(error) = choose_protocol(shard, &stream, listener).await {
            connection::report(&stream, &error);
        }
    });
}

/// A Kafka request begins with its size, which none of the others' first bytes can sensibly be.
async fn choose_protocol(shard: Rc<Shard>, stream: &Stream, listener: Arc<str>) -> io::Result<()> {
    let login = Login::begin(&shard, stream, &listener).await?;
    let first = runtime::timeout_at(login.limit(FIRST_BYTES_TIMEOUT), stream.read_array::<4>()).await;
    match first.map_err(|_| io::ErrorKind::TimedOut)?? {
        first @ [0x80..=0xff, ..] => native::greet(shard, stream.clone(), listener, first, login).await,
        [0x16, 3, ..] => {
            Err(invalid("it began a TLS handshake, and this port is plain text: turn TLS off in the client"))
        }
        [b'A'..=b'Z', b'A'..=b'Z', b'A'..=b'Z', b'A'..=b'Z' | b' '] => {
            Err(invalid("it sent an HTTP request, and this port speaks only Kafka's protocol and Millrace's"))
        }
        first => kafka::serve(shard, stream.clone(), listener, first, login).await,
    }
}
