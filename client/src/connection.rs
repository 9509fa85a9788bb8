//! One socket to a broker, with any number of requests in flight. No method waits for the network.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use millrace_wire::access::IdentifyRequest;
use millrace_wire::client::{Request, Response};
use millrace_wire::frame::{self, GREETING_BYTES, Greeting, HEADER_BYTES, Header, Limits, Port};
use millrace_wire::{Endpoint, Message};
use rustc_hash::FxHashMap;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::security::{Attempt, Outcome};
use crate::{ClientConfig, Error, Login, Security, lock};

/// For TLS and the login too.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const LIMITS: Limits = Limits { body_bytes: 64 << 20, payload_bytes: 256 << 20 };
const LOGIN_LIMITS: Limits = Limits { body_bytes: 64 << 10, payload_bytes: 0 };
/// The first byte of what a TLS listener answers plain text with.
const TLS_ALERT: u8 = 0x15;

/// Where a connection goes: a broker, and the shard to ask for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub endpoint: Endpoint,
    pub shard: Option<u16>,
}

/// A request that got no answer.
#[derive(Debug)]
pub(crate) struct Lost {
    /// Whether the broker may have received it.
    pub sent: bool,
    pub cause: Error,
}

/// A response and its payload, or None for a request that expects none and has been written.
pub(crate) type Reply = Option<(Response, Bytes)>;
type Replier = oneshot::Sender<Result<Reply, Lost>>;
type Awaited = Mutex<FxHashMap<u64, Replier>>;

struct Outgoing {
    request: Option<Request>,
    payload: Vec<Bytes>,
    replier: Replier,
}

/// The socket closes when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Connection(Arc<Handle>);

struct Handle {
    endpoint: Endpoint,
    /// Bounded by the callers, each of which limits what it has in flight.
    outgoing: mpsc::UnboundedSender<Outgoing>,
    greeted: Arc<AtomicBool>,
    _stop_on_drop: oneshot::Sender<()>,
}

impl Connection {
    pub fn open(route: Route, config: &ClientConfig) -> Self {
        let (outgoing, queue) = mpsc::unbounded_channel();
        let (_stop_on_drop, stopped) = oneshot::channel();
        let (endpoint, greeted) = (route.endpoint.clone(), Arc::<AtomicBool>::default());
        let traffic =
            Traffic { queue, outgoing: outgoing.clone(), awaited: Awaited::default(), greeted: greeted.clone() };
        tokio::spawn(run(route, config.security.clone(), traffic, stopped));
        let connection = Self(Arc::new(Handle { endpoint, outgoing, greeted, _stop_on_drop }));
        if !config.client_id.is_empty() {
            // It is first in the queue, so nothing need wait for its answer. A call that is dropped would be withdrawn.
            tokio::spawn(connection.send(IdentifyRequest { client_id: config.client_id.clone() }, Vec::new()));
        }
        connection
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    pub fn is_closed(&self) -> bool {
        self.0.outgoing.is_closed()
    }

    pub fn is_greeted(&self) -> bool {
        self.0.greeted.load(Ordering::Relaxed)
    }

    /// Resolves once the broker has answered the greeting, which a frozen one does not.
    pub fn greeted(&self) -> Call {
        self.enqueue(None, Vec::new())
    }

    pub fn send(&self, request: impl Into<Request>, payload: Vec<Bytes>) -> Call {
        self.enqueue(Some(request.into()), payload)
    }

    /// Sends a request without a payload, and gives up if it is not answered within `patience`.
    pub async fn call<T: TryFrom<Response>>(
        &self,
        request: impl Into<Request>,
        patience: Duration,
    ) -> Result<T, Error> {
        let reply = timeout(patience, self.send(request, Vec::new())).await.map_err(|_| silent(self.endpoint()))?;
        Ok(expect(reply.map_err(|lost| lost.cause)?)?.0)
    }

    fn enqueue(&self, request: Option<Request>, payload: Vec<Bytes>) -> Call {
        let (replier, reply) = oneshot::channel();
        if let Err(unsent) = self.0.outgoing.send(Outgoing { request, payload, replier }) {
            let cause = Error::Connection(format!("{}: the connection is closed", self.endpoint()));
            let _ = unsent.0.replier.send(Err(Lost { sent: false, cause }));
        }
        Call(reply)
    }
}

pub(crate) fn silent(endpoint: &Endpoint) -> Error {
    Error::Connection(format!("{endpoint} does not answer"))
}

/// The response of the kind that the request calls for, and its payload.
pub(crate) fn expect<T: TryFrom<Response>>(reply: Reply) -> Result<(T, Bytes), Error> {
    let wrong = || Error::Connection("a broker answered with the wrong kind of response".into());
    match reply.ok_or_else(wrong)? {
        (Response::Error(error), _) => Err(error.code.because(error.message).into()),
        (response, payload) => Ok((response.try_into().map_err(|_| wrong())?, payload)),
    }
}

/// The outcome of one request. Dropping it withdraws the request, unless that is already on its way.
pub(crate) struct Call(oneshot::Receiver<Result<Reply, Lost>>);

impl Future for Call {
    type Output = Result<Reply, Lost>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(Lost { sent: true, cause: Error::Connection("the runtime has shut down".into()) });
        Pin::new(&mut self.0).poll(context).map(|reply| reply.unwrap_or_else(stopped))
    }
}

/// What a connection's task works with.
struct Traffic {
    queue: mpsc::UnboundedReceiver<Outgoing>,
    /// For the task's own requests.
    outgoing: mpsc::UnboundedSender<Outgoing>,
    awaited: Awaited,
    greeted: Arc<AtomicBool>,
}

async fn run(route: Route, security: Security, mut traffic: Traffic, stopped: oneshot::Receiver<()>) {
    let fault = tokio::select! {
        biased;
        _ = stopped => io::Error::other("the connection was given up"),
        Err(error) = traffic.carry(&route, &security) => error,
    };
    let cause = explain(&route.endpoint, &fault);
    tracing::debug!("{cause}");
    let Traffic { mut queue, awaited, .. } = traffic;
    queue.close();
    for (_, replier) in lock(&awaited).drain() {
        let _ = replier.send(Err(Lost { sent: true, cause: cause.clone() }));
    }
    while let Some(unsent) = queue.recv().await {
        let _ = unsent.replier.send(Err(Lost { sent: false, cause: cause.clone() }));
    }
}

fn explain(endpoint: &Endpoint, fault: &io::Error) -> Error {
    let inner = fault.get_ref();
    if let Some(tls) = inner.and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        let is_final = matches!(tls, rustls::Error::InvalidCertificate(_) | rustls::Error::AlertReceived(_));
        let text = format!("{endpoint}: TLS failed: {tls}");
        return if is_final { Error::Tls(text) } else { Error::Connection(text) };
    }
    match inner.and_then(|inner| inner.downcast_ref::<Error>()) {
        Some(Error::Tls(cause)) => Error::Tls(format!("{endpoint}: {cause}")),
        Some(refusal @ Error::Refused(_)) => refusal.clone(),
        _ if fault.kind() == io::ErrorKind::UnexpectedEof => {
            Error::Connection(format!("{endpoint}: the broker closed the connection"))
        }
        _ => Error::Connection(format!("{endpoint}: {fault}")),
    }
}

impl Traffic {
    /// Returns only with an error, as do the functions that it calls.
    async fn carry(&mut self, route: &Route, security: &Security) -> io::Result<()> {
        let (Endpoint { host, port }, deadline) = (&route.endpoint, Instant::now() + GREETING_TIMEOUT);
        let mut stream = timeout_at(deadline, TcpStream::connect((host.as_str(), *port))).await??;
        stream.set_nodelay(true)?;
        let login = security.login.as_ref();
        match &security.tls {
            None => self.converse(stream.split(), route.shard, login, deadline).await,
            Some(tls) => {
                let stream = timeout_at(deadline, Box::pin(tls.connect(host, stream))).await??;
                self.converse(tokio::io::split(stream), route.shard, login, deadline).await
            }
        }
    }

    async fn converse(
        &mut self,
        (reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
        shard: Option<u16>,
        login: Option<&Login>,
        deadline: Instant,
    ) -> io::Result<()> {
        let mut reader = BufReader::new(reader);
        let lifetime = timeout_at(deadline, greet(&mut reader, &mut writer, shard, login)).await??;
        self.greeted.store(true, Ordering::Relaxed);
        tokio::select! {
            error = read_responses(reader, &self.awaited) => error,
            error = write_requests(writer, &mut self.queue, &self.awaited) => error,
            error = stay_logged_in(login.zip(lifetime), &self.outgoing) => error.map_err(io::Error::other),
        }
    }
}

/// Also logs in, and tells how long that lasts.
async fn greet(
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    shard: Option<u16>,
    login: Option<&Login>,
) -> io::Result<Option<Duration>> {
    writer.write_all(&Greeting::encode(Port::Client, shard)).await.and(writer.flush().await)?;
    let mut greeting = [reader.read_u8().await?; GREETING_BYTES];
    if greeting[0] == TLS_ALERT {
        return Err(io::Error::other(Error::Tls("that listener uses TLS, and this client does not".into())));
    }
    reader.read_exact(&mut greeting[1..]).await?;
    Greeting::decode(Port::Client, &greeting).map_err(io::Error::other)?;
    let Some(login) = login else { return Ok(None) };
    let mut outcome = Attempt::begin(login);
    loop {
        let (attempt, request) = match outcome {
            Outcome::Ask(attempt, request) => (attempt, Request::from(request)),
            Outcome::Done(lifetime) => return Ok(lifetime),
        };
        writer.write_all(&frame::encode(0, &request, 0)).await.and(writer.flush().await)?;
        let (_, response) = read_response(reader, LOGIN_LIMITS).await?;
        let (response, _) = expect(Some((response, Bytes::new()))).map_err(io::Error::other)?;
        outcome = attempt.take(login, response).await.map_err(io::Error::other)?;
    }
}

/// Logs in again halfway through each login's life, while other requests go on.
async fn stay_logged_in(
    mut session: Option<(&Login, Duration)>,
    outgoing: &mpsc::UnboundedSender<Outgoing>,
) -> Result<(), Error> {
    while let Some((login, lifetime)) = session {
        sleep(lifetime / 2).await;
        let mut outcome = Attempt::begin(login);
        session = loop {
            let (attempt, request) = match outcome {
                Outcome::Ask(attempt, request) => (attempt, Some(request.into())),
                Outcome::Done(lifetime) => break Some(login).zip(lifetime),
            };
            let (replier, reply) = oneshot::channel();
            let _ = outgoing.send(Outgoing { request, payload: Vec::new(), replier });
            outcome = attempt.take(login, expect(Call(reply).await.map_err(|lost| lost.cause)?)?.0).await?;
        };
    }
    std::future::pending().await
}

async fn write_requests(
    mut writer: impl AsyncWrite + Unpin,
    queue: &mut mpsc::UnboundedReceiver<Outgoing>,
    awaited: &Awaited,
) -> io::Result<()> {
    let mut request_id = 0;
    while let Some(Outgoing { request, payload, replier }) = queue.recv().await {
        let Some(request) = request.filter(|_| !replier.is_closed()) else {
            let _ = replier.send(Ok(None));
            continue;
        };
        request_id += 1;
        lock(awaited).insert(request_id, replier);
        let head = frame::encode(request_id, &request, payload.iter().map(Bytes::len).sum());
        let mut slices: Vec<_> = std::iter::once(&head).chain(&payload).map(|bytes| IoSlice::new(bytes)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match writer.write_vectored(rest).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => IoSlice::advance_slices(&mut rest, written),
            }
        }
        writer.flush().await?;
        if matches!(&request, Request::Produce(produce) if produce.acks == 0)
            && let Some(replier) = lock(awaited).remove(&request_id)
        {
            let _ = replier.send(Ok(None));
        }
    }
    Err(io::ErrorKind::ConnectionAborted.into())
}

/// Leaves its payload unread.
async fn read_response(reader: &mut (impl AsyncRead + Unpin), limits: Limits) -> io::Result<(Header, Response)> {
    let mut raw = [0; HEADER_BYTES];
    reader.read_exact(&mut raw).await?;
    let header = Header::decode(&raw, limits).map_err(io::Error::other)?;
    let mut body = vec![0; header.body_bytes];
    reader.read_exact(&mut body).await?;
    header.verify(&body).map_err(io::Error::other)?;
    Ok((header, Response::decode(header.kind, &body).map_err(io::Error::other)?))
}

async fn read_responses(mut reader: impl AsyncRead + Unpin, awaited: &Awaited) -> io::Result<()> {
    let mut buffers = PayloadBuffers::default();
    loop {
        let (header, response) = read_response(&mut reader, LIMITS).await?;
        let mut buffer = buffers.take(header.payload_bytes);
        while let missing @ 1.. = header.payload_bytes - buffer.len() {
            if reader.read_buf(&mut (&mut buffer).limit(missing)).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let payload = buffers.share(buffer);
        if let Some(replier) = lock(awaited).remove(&header.request_id) {
            let _ = replier.send(Ok(Some((response, payload))));
        }
    }
}

/// Reuses large buffers once their records are dropped, because faulting in fresh pages costs more than the read.
#[derive(Default)]
struct PayloadBuffers(VecDeque<BytesMut>);

impl PayloadBuffers {
    const REUSED_FROM_BYTES: usize = 128 << 10;
    const KEPT: usize = 3;

    fn take(&mut self, bytes: usize) -> BytesMut {
        if bytes < Self::REUSED_FROM_BYTES {
            return BytesMut::with_capacity(bytes);
        }
        let free = self.0.iter_mut().position(|buffer| buffer.try_reclaim(bytes));
        free.and_then(|index| self.0.remove(index))
            .unwrap_or_else(|| BytesMut::with_capacity(bytes.next_power_of_two()))
    }

    fn share(&mut self, mut buffer: BytesMut) -> Bytes {
        if buffer.len() < Self::REUSED_FROM_BYTES {
            return buffer.freeze();
        }
        let payload = buffer.split().freeze();
        self.0.truncate(Self::KEPT - 1);
        self.0.push_front(buffer);
        payload
    }
}
