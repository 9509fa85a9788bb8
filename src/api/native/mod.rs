//! Millrace's own client protocol, as `docs/protocol.md` describes it.

mod groups;
mod requests;
mod sasl;
mod transactions;

use std::future::ready;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::frame::{GREETING_BYTES, Greeting, Limits, Port};
use millrace_wire::login::REQUEST_KIND;

use self::requests::Client;
use super::FIRST_METADATA_WAIT;
use super::connection::{self, Cost, MAX_BODY_BYTES, Protocol, Reply, invalid};
use super::login::Login;
use crate::broker::caller::{Caller, Prepaid};
use crate::broker::metrics::RequestType;
use crate::broker::shard::Shard;
use crate::runtime::framed::{Frame, FrameReader, Source};
use crate::runtime::net::Stream;
use crate::runtime::{self, Budget, Permit};

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers the greeting that began with `first`, takes the login, and moves the connection to the shard that it asks for.
pub async fn greet(
    shard: Rc<Shard>,
    stream: Stream,
    listener: Arc<str>,
    first: [u8; 4],
    mut login: Box<Login>,
) -> io::Result<()> {
    let rest = runtime::timeout_at(login.limit(GREETING_TIMEOUT), stream.read_array::<{ GREETING_BYTES - 4 }>()).await;
    let bytes = [&first[..], &rest.map_err(|_| io::ErrorKind::TimedOut)??].concat();
    let greeting = Greeting::decode(Port::Client, bytes.first_chunk().expect("both parts were read"));
    // A client with stale metadata may name a shard that is gone. Any other serves it too.
    let asked = greeting.as_ref().ok().and_then(|greeting| greeting.shard);
    let home = asked.filter(|&asked| asked < shard.common.router.shards()).unwrap_or(shard.index);
    // Even a refused client gets our greeting, from which it can tell its user what is wrong.
    let answered = stream.write_all(&Greeting::encode(Port::Client, Some(home))).await;
    greeting.map_err(invalid).and(answered)?;
    if login.frame_limit().is_some() {
        runtime::timeout_at(login.deadline, Box::pin(sasl::log_in(&shard, &stream, &mut login))).await??;
    }
    shard.common.router.send(home, |shard| runtime::spawn(serve(shard.clone(), stream, listener, login))).await;
    Ok(())
}

async fn serve(shard: Rc<Shard>, stream: Stream, listener: Arc<str>, login: Box<Login>) {
    let limits = Limits { body_bytes: MAX_BODY_BYTES, payload_bytes: shard.common.config.request_max_bytes };
    let unsent = Budget::new(2 * shard.max_fetch_bytes());
    let caller = Caller::new(shard.clone(), listener, stream.peer_addr().ip(), login.user());
    let client = Rc::new(Client { caller, stream: stream.clone(), unsent });
    let native = |source| Native {
        reader: FrameReader::over(source, limits),
        prepaid: Prepaid::default(),
        client,
        shard: shard.clone(),
        login,
    };
    connection::serve(shard.clone(), stream, native).await;
}

struct Native {
    reader: FrameReader,
    prepaid: Prepaid,
    client: Rc<Client>,
    shard: Rc<Shard>,
    login: Box<Login>,
}

impl Protocol for Native {
    const ORDERED: bool = false;
    type Frame = Frame;

    fn source(&self) -> &Source {
        self.reader.source()
    }

    async fn announce(&mut self) -> io::Result<Option<Cost>> {
        let (header, caller) = (self.reader.header().await?, &self.client.caller);
        if header.is_some() && !caller.can_be_judged() {
            let loaded = runtime::timeout(FIRST_METADATA_WAIT, caller.until_it_can_be_judged()).await;
            loaded.map_err(|_| io::Error::other("this broker has not yet been sent the ACLs"))?;
        }
        if let Some(header) = header.as_ref().filter(|header| header.payload_bytes > 0) {
            self.prepaid = caller.pace_produce(header.payload_bytes, self.reader.source()).await?;
        }
        Ok(header.map(|it| Cost { weight: it.body_bytes, body_bytes: it.body_bytes, payload_bytes: it.payload_bytes }))
    }

    async fn receive(&mut self) -> io::Result<Frame> {
        let frame = self.reader.frame().await?.expect("its header has been read");
        self.prepaid.settle();
        Ok(frame)
    }

    fn request_type(frame: &Frame) -> Option<RequestType> {
        RequestType::native(frame.header.kind)
    }

    async fn start(&mut self, frame: Frame, memory: Option<Permit>) -> io::Result<BoxedLocal<Reply>> {
        let for_login = frame.header.kind == REQUEST_KIND;
        self.login.check(for_login)?;
        if for_login {
            let response = Box::pin(sasl::authenticate(&self.shard, &mut self.login, frame)).await?;
            return Ok(ready(Reply::plain(response)).boxed_local());
        }
        let work = requests::start(&self.client, frame, memory).await;
        self.client.caller.check_unrouted()?;
        Ok(work)
    }
}
