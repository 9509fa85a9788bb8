//! One socket to a broker, with any number of requests in flight. No method waits for the network.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use millrace_wire::client::{Request, Response};
use millrace_wire::frame::{self, GREETING_BYTES, Greeting, HEADER_BYTES, Header, Limits, Port};
use millrace_wire::{Endpoint, Message};
use rustc_hash::FxHashMap;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::{Error, lock};

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const LIMITS: Limits = Limits { body_bytes: 64 << 20, payload_bytes: 256 << 20 };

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
    pub fn open(route: Route) -> Self {
        let (outgoing, queue) = mpsc::unbounded_channel();
        let (_stop_on_drop, stopped) = oneshot::channel();
        let (endpoint, greeted) = (route.endpoint.clone(), Arc::<AtomicBool>::default());
        tokio::spawn(run(route, queue, greeted.clone(), stopped));
        Self(Arc::new(Handle { endpoint, outgoing, greeted, _stop_on_drop }))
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

async fn run(
    route: Route,
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
    greeted: Arc<AtomicBool>,
    stopped: oneshot::Receiver<()>,
) {
    let awaited = Awaited::default();
    let traffic = async {
        let mut stream = timeout(GREETING_TIMEOUT, greet(&route)).await??;
        greeted.store(true, Ordering::Relaxed);
        let (reader, writer) = stream.split();
        tokio::select! {
            error = read_responses(reader, &awaited) => error,
            error = write_requests(writer, &mut queue, &awaited) => error,
        }
    };
    let fault = tokio::select! {
        biased;
        _ = stopped => "the connection was given up".into(),
        Err(error) = traffic => match error.kind() {
            io::ErrorKind::UnexpectedEof => "the broker closed the connection".into(),
            _ => error.to_string(),
        },
    };
    let cause = Error::Connection(format!("{}: {fault}", route.endpoint));
    tracing::debug!("{cause}");
    queue.close();
    for (_, replier) in lock(&awaited).drain() {
        let _ = replier.send(Err(Lost { sent: true, cause: cause.clone() }));
    }
    while let Some(unsent) = queue.recv().await {
        let _ = unsent.replier.send(Err(Lost { sent: false, cause: cause.clone() }));
    }
}

async fn greet(route: &Route) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect((route.endpoint.host.as_str(), route.endpoint.port)).await?;
    stream.set_nodelay(true)?;
    stream.write_all(&Greeting::encode(Port::Client, route.shard)).await?;
    let mut greeting = [0; GREETING_BYTES];
    stream.read_exact(&mut greeting).await?;
    Greeting::decode(Port::Client, &greeting).map_err(io::Error::other)?;
    Ok(stream)
}

/// Returns only with an error, as does `read_responses`.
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
        if matches!(&request, Request::Produce(produce) if produce.acks == 0)
            && let Some(replier) = lock(awaited).remove(&request_id)
        {
            let _ = replier.send(Ok(None));
        }
    }
    Err(io::ErrorKind::ConnectionAborted.into())
}

async fn read_responses(reader: impl AsyncRead + Unpin, awaited: &Awaited) -> io::Result<()> {
    let mut reader = BufReader::new(reader);
    let mut buffers = PayloadBuffers::default();
    loop {
        let mut raw = [0; HEADER_BYTES];
        reader.read_exact(&mut raw).await?;
        let header = Header::decode(&raw, LIMITS).map_err(io::Error::other)?;
        let mut body = vec![0; header.body_bytes];
        reader.read_exact(&mut body).await?;
        header.verify(&body).map_err(io::Error::other)?;
        let response = Response::decode(header.kind, &body).map_err(io::Error::other)?;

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
