//! TCP listeners and streams. Both are `Send`, and work on whichever executor awaits them.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use millrace_wire::Endpoint;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType, sockopt};

use super::process::retry_while_held;
use super::reactor::Reactor;
use super::tls::Session;
use super::{sleep, unblock, yield_if_needed};

const BACKLOG: i32 = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// No poll waits on a socket whose peer has finished sending, so a full one is tried at intervals.
const HALF_CLOSED_RETRY: Duration = Duration::from_millis(10);
/// A look-up keeps its thread even when its dial is abandoned, so a dead name server must not be asked without end.
const MOST_LOOKUPS: usize = 64;
/// The most that a socket's buffer is grown to hold, since the kernel's memory is not free either.
const MOST_HELD_BYTES: usize = 2 << 20;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Between looks at something that no poll can wait for.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_secs(1)];

async fn pause(count: u32) {
    sleep(PAUSES[1].min(PAUSES[0] * 2u32.saturating_pow(count))).await;
}

/// A registration lasts for one wait, so between waits a descriptor belongs to no executor and can move to another.
async fn readable(fd: &impl AsRawFd) -> io::Result<()> {
    Reactor::current().ring.readable(fd).end().await
}

async fn writable(fd: &impl AsRawFd) -> io::Result<()> {
    if !Reactor::current().ring.writable(fd).end_with_room().await? {
        sleep(HALF_CLOSED_RETRY).await;
    }
    Ok(())
}

pub struct Listener(TcpListener);

impl Listener {
    /// Blocks, so it is for start-up. An empty host is every interface. SO_REUSEPORT stays off, so that a port in use
    /// is an error.
    pub fn bind(endpoint: &Endpoint) -> io::Result<Self> {
        Self::bind_first_address(endpoint).map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::AddrInUse => "; stop the process that holds the port, or choose another",
                ErrorKind::AddrNotAvailable => "; choose an address of this machine",
                ErrorKind::PermissionDenied => "; choose a port above 1023",
                _ => "",
            };
            io::Error::new(error.kind(), format!("cannot listen on {endpoint}: {error}{advice}"))
        })
    }

    fn bind_first_address(endpoint: &Endpoint) -> io::Result<Self> {
        let bind = |ip: IpAddr| retry_while_held(ErrorKind::AddrInUse, || TcpListener::bind((ip, endpoint.port)));
        let listener = if endpoint.host.is_empty() {
            match bind(Ipv6Addr::UNSPECIFIED.into()) {
                Err(error) if error.kind() != ErrorKind::AddrInUse => bind(Ipv4Addr::UNSPECIFIED.into()),
                result => result,
            }
        } else {
            // Falling back to a name's other addresses would hide a port in use.
            bind(look_up(endpoint)?[0].ip())
        }?;
        rustix::net::listen(&listener, BACKLOG)?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Waits out errors, such as a lack of descriptors. Cancel-safe.
    pub async fn accept(&self) -> Stream {
        let mut warned = false;
        loop {
            yield_if_needed().await;
            let result = match self.0.accept().and_then(|(socket, peer)| Stream::new(socket, peer)) {
                Ok(stream) => return stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => readable(&self.0).await,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => Ok(()),
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!("cannot accept a connection, and will keep trying: {error}");
                }
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

/// Resolves the host afresh and tries its addresses in turn. It has no deadline of its own: use `timeout`.
///
/// `ErrorKind::ConnectionRefused` means that the host answered and that nothing listens there.
pub async fn connect(endpoint: &Endpoint) -> io::Result<Stream> {
    let mut failure = io::Error::from(ErrorKind::HostUnreachable);
    for address in resolve(endpoint).await? {
        match dial(address).await {
            Ok(stream) => return Ok(stream),
            Err(error) if failure.kind() != ErrorKind::ConnectionRefused => failure = error,
            Err(_) => {}
        }
    }
    Err(failure)
}

async fn dial(address: SocketAddr) -> io::Result<Stream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?;
    match rustix::net::connect(&socket, &address) {
        Err(Errno::INPROGRESS) => {
            writable(&socket).await?;
            sockopt::socket_error(&socket)??;
        }
        result => result?,
    }
    let socket = TcpStream::from(socket);
    // Dialling a closed local port often enough connects a socket to itself.
    if socket.local_addr()? == address {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Stream::new(socket, address)
}

async fn resolve(endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    static LOOKUPS: AtomicUsize = AtomicUsize::new(0);
    struct Lookup(Endpoint);
    impl Drop for Lookup {
        fn drop(&mut self) {
            LOOKUPS.fetch_sub(1, Ordering::Relaxed);
        }
    }

    if let Ok(ip) = endpoint.host.parse() {
        return Ok(vec![SocketAddr::new(ip, endpoint.port)]);
    }
    let (running, lookup) = (LOOKUPS.fetch_add(1, Ordering::Relaxed), Lookup(endpoint.clone()));
    if running >= MOST_LOOKUPS {
        return Err(io::Error::other("too many host name look-ups are unanswered"));
    }
    unblock(move || look_up(&lookup.0)).await?
}

/// Never empty, and IPv4 comes first.
fn look_up(endpoint: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    let mut addresses: Vec<_> = (endpoint.host.as_str(), endpoint.port).to_socket_addrs()?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    if addresses.is_empty() { Err(io::Error::other("the host name has no address")) } else { Ok(addresses) }
}

/// A connection, unbuffered unless it has TLS. Clones share the socket, so that one task can read while another writes.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    socket: TcpStream,
    peer: SocketAddr,
    received: AtomicU64,
    sent: AtomicU64,
    counted: OnceLock<Arc<()>>,
    tls: OnceLock<Box<Session>>,
}

/// While this lives, the socket is readable only once it holds so many bytes, and the kernel makes room for them.
struct LowWaterMark<'a>(&'a Stream);

impl LowWaterMark<'_> {
    #[expect(unsafe_code)]
    fn set(&self, bytes: libc::c_int) {
        let (fd, length) = (self.0.as_fd().as_raw_fd(), size_of_val(&bytes) as libc::socklen_t);
        // SAFETY: the pointer and the length are those of a live integer. It cannot fail on an open TCP socket.
        unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, (&raw const bytes).cast(), length) };
    }
}

impl Drop for LowWaterMark<'_> {
    fn drop(&mut self) {
        self.set(1);
    }
}

impl Stream {
    fn new(socket: TcpStream, peer: SocketAddr) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        let (received, sent, counted, tls) = Default::default();
        Ok(Self(Arc::new(Shared { socket, peer, received, sent, counted, tls })))
    }

    /// The socket holds one reference to `count` for as long as it is open.
    pub fn count_in(&self, count: &Arc<()>) {
        self.0.counted.get_or_init(|| count.clone());
    }

    pub(super) fn tls(&self) -> Option<&Session> {
        self.0.tls.get().map(Box::as_ref)
    }

    pub(super) fn set_tls(&self, session: Session) {
        assert!(self.0.tls.set(Box::new(session)).is_ok(), "a stream has one handshake");
    }

    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer
    }

    pub fn received_bytes(&self) -> u64 {
        self.0.received.load(Ordering::Relaxed)
    }

    pub fn sent_bytes(&self) -> u64 {
        self.0.sent.load(Ordering::Relaxed)
    }

    /// Waits until `bytes` can be read without waiting. That may be never, if they are many. Cancel-safe.
    pub async fn until_holding(&self, bytes: usize) -> io::Result<()> {
        match self.tls() {
            Some(session) if session.opened_bytes() >= bytes => return Ok(()),
            // The length of what is still encrypted promises nothing.
            Some(_) => std::future::pending().await,
            None => {}
        }
        let holds = || rustix::io::ioctl_fionread(self).map(|held| held >= bytes as u64);
        if holds()? {
            return Ok(());
        }
        let mark = (bytes <= MOST_HELD_BYTES).then(|| LowWaterMark(self));
        mark.iter().for_each(|mark| mark.set(bytes as libc::c_int));
        for count in (0..u32::MAX).cycle() {
            // A socket that is full or has ended is readable with less.
            self.readable().await?;
            if holds()? {
                break;
            }
            pause(count).await;
        }
        Ok(())
    }

    /// Whether the other side has hung up, and left fewer than `bytes` to be read. Over TLS it can miss that.
    pub fn ends_within(&self, bytes: usize) -> io::Result<bool> {
        let mut ended = [PollFd::new(self, PollFlags::RDHUP)];
        if rustix::io::retry_on_intr(|| poll(&mut ended, Some(&Timespec::default())))? == 0 {
            return Ok(false);
        }
        Ok(rustix::io::ioctl_fionread(self)? as usize + self.tls().map_or(0, Session::most_held_bytes) < bytes)
    }

    /// What the socket has taken and not yet sent, for want of room at the other end or on the way.
    #[expect(unsafe_code)]
    pub fn backlog_bytes(&self) -> u64 {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one integer. It cannot fail on a TCP socket that is not listening.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut bytes) };
        bytes as u64
    }

    /// Or until the connection has failed, which leaves the count as it was.
    pub async fn until_no_backlog(&self) {
        let must_wait = |_: &u32| self.backlog_bytes() > 0 && self.0.socket.peer_addr().is_ok();
        for count in (0..u32::MAX).cycle().take_while(must_wait) {
            pause(count).await;
        }
    }

    /// Ends the connection for every clone: reads find its end, and writes fail.
    pub fn shutdown(&self) {
        // It fails only if the connection has already ended.
        let _ = self.0.socket.shutdown(Shutdown::Both);
    }

    /// Makes the connection fail once bytes have waited this long for the other side to take them. An idle one is
    /// probed, or it would never learn that the other side gave up while the link was cut.
    pub fn limit_unacknowledged(&self, limit: Duration) -> io::Result<()> {
        sockopt::set_tcp_keepidle(self, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(self, PROBE_INTERVAL)?;
        Ok(sockopt::set_tcp_user_timeout(self, u32::try_from(limit.as_millis()).unwrap_or(u32::MAX))?)
    }

    /// Takes exactly `N` bytes from the socket, and no more.
    pub async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = Vec::with_capacity(N);
        while bytes.len() < N {
            let missing = N - bytes.len();
            if self.receive(&mut bytes, missing).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(std::array::from_fn(|index| bytes[index]))
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.send(&[IoSlice::new(bytes)]).await?..];
        }
        Ok(())
    }

    pub(super) async fn readable(&self) -> io::Result<()> {
        if self.tls().is_some_and(Session::is_readable) { Ok(()) } else { readable(&self.0.socket).await }
    }

    /// Appends up to `most` bytes, for which `buffer` must have room. Gives 0 at the end of the stream. Cancel-safe.
    pub(super) async fn receive(&self, buffer: &mut Vec<u8>, most: usize) -> io::Result<usize> {
        yield_if_needed().await;
        loop {
            let received = match self.tls() {
                None => self.try_receive(buffer, most),
                Some(session) => session.try_receive(self, buffer, most),
            };
            match received {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable().await?,
                received => return received,
            }
        }
    }

    /// From the socket itself, beneath any TLS.
    #[expect(unsafe_code)]
    pub(super) fn try_receive(&self, buffer: &mut Vec<u8>, most: usize) -> io::Result<usize> {
        let ((filled, _), _) = rustix::net::recv(self, &mut buffer.spare_capacity_mut()[..most], RecvFlags::empty())?;
        let received = filled.len();
        // SAFETY: `recv` has initialised that many bytes at the start of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + received) };
        self.0.received.fetch_add(received as u64, Ordering::Relaxed);
        Ok(received)
    }

    /// Sends some of `slices`. If this is cancelled, the connection must be dropped.
    pub(super) async fn send(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.tls() {
            None => self.write_with(|socket| socket.try_send(slices)).await,
            // Boxed, or every connection would have room for it.
            Some(session) => Box::pin(session.send(self, slices)).await,
        }
    }

    /// To the socket itself, for `write_with`.
    pub(super) fn try_send(&self, slices: &[IoSlice<'_>]) -> Result<usize, Errno> {
        rustix::net::sendmsg(self, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
    }

    /// Calls `write` until the socket has room.
    pub(super) async fn write_with(&self, mut write: impl FnMut(&Self) -> Result<usize, Errno>) -> io::Result<usize> {
        yield_if_needed().await;
        loop {
            match write(self) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(Errno::AGAIN) => writable(&self.0.socket).await?,
                Err(error) => return Err(error.into()),
                Ok(sent) => {
                    self.0.sent.fetch_add(sent as u64, Ordering::Relaxed);
                    return Ok(sent);
                }
            }
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.socket.as_fd()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::runtime::block_on;

    fn listen(host: &str) -> (Listener, Endpoint) {
        let listener = Listener::bind(&Endpoint { host: host.to_owned(), port: 0 }).unwrap();
        let port = listener.local_addr().unwrap().port();
        (listener, Endpoint { host: host.to_owned(), port })
    }

    pub async fn connected_pair() -> (Stream, Stream) {
        let (listener, endpoint) = listen("127.0.0.1");
        (connect(&endpoint).await.unwrap(), listener.accept().await)
    }

    #[test]
    fn a_full_socket_whose_peer_has_finished_sending_is_not_tried_without_pause() {
        block_on(async {
            let ((near, far), tries) = (connected_pair().await, std::cell::Cell::new(0));
            far.0.socket.shutdown(Shutdown::Write).unwrap();
            let write = |socket: &Stream| {
                let written = rustix::io::write(socket, &[0; 1 << 16]);
                tries.update(|tries| tries + u32::from(written.is_err()));
                written
            };
            let fill = async { while near.write_with(write).await.is_ok() {} };
            crate::runtime::timeout(20 * HALF_CLOSED_RETRY, fill).await.unwrap_err();
            assert!(tries.get() < 100, "{tries:?}");
        })
        .unwrap();
    }

    #[test]
    fn a_backlog_ends_when_the_peer_reads_it_or_is_gone() {
        block_on(async {
            let (near, far) = connected_pair().await;
            let fill = || while rustix::io::write(&near, &[0; 1 << 16]).is_ok() {};
            fill();
            assert!(futures_lite::future::poll_once(near.until_no_backlog()).await.is_none());
            let read = async { while far.read_array::<4096>().await.is_ok() {} };
            futures_lite::future::or(near.until_no_backlog(), read).await;
            assert_eq!(near.backlog_bytes(), 0);
            fill();
            drop(far);
            crate::runtime::timeout(Duration::from_secs(60), near.until_no_backlog()).await.unwrap();
        })
        .unwrap();
    }

    #[test]
    fn a_port_in_use_is_an_error_that_names_it() {
        let (_listener, endpoint) = listen("localhost");
        let error = Listener::bind(&endpoint).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::AddrInUse);
        assert!(error.to_string().contains(&endpoint.to_string()), "{error}");
    }

    #[test]
    fn a_dial_by_name_connects_and_a_closed_port_refuses() {
        block_on(async {
            let (listener, endpoint) = listen("localhost");
            let (dialled, accepted) = (connect(&endpoint).await.unwrap(), listener.accept().await);
            assert!(dialled.0.socket.nodelay().unwrap() && accepted.0.socket.nodelay().unwrap());
            dialled.write_all(b"abc").await.unwrap();
            assert_eq!(accepted.read_array().await.unwrap(), *b"ab");
            dialled.shutdown();
            assert_eq!(accepted.read_array::<2>().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);

            // Bound, so that no other test takes the port, but not listening.
            let closed = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
            rustix::net::bind(&closed, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
            let port = TcpListener::from(closed.try_clone().unwrap()).local_addr().unwrap().port();
            let error = connect(&Endpoint { host: "127.0.0.1".to_owned(), port }).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        })
        .unwrap();
    }
}
