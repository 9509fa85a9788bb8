//! Stands between local brokers, so that their links can be cut without root.
//!
//! Each broker is dialled at a port of the proxy, and listens at another. The handshake tells who is dialling.

mod link;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use futures_lite::future::or;
use millrace_wire::BrokerId;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};

use link::{Cut, Cuts};

const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// The loopback ports of one broker.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub broker: BrokerId,
    pub dialled: u16,
    pub bound: u16,
}

/// Dropping it closes its ports and connections.
#[derive(Debug)]
pub struct Proxy {
    cuts: watch::Sender<Cuts>,
    stop: Arc<Notify>,
    /// Its own, so that no pause of the caller's looks like a cut.
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    pub(super) fn start(routes: impl IntoIterator<Item = Route>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (cuts, stop) = (watch::Sender::default(), Arc::new(Notify::new()));
        for route in routes {
            runtime.spawn(stand_in(route, cuts.subscribe()));
        }
        let stopped = stop.clone();
        let thread = std::thread::Builder::new().name("proxy".into());
        let thread = thread.spawn(move || runtime.block_on(stopped.notified()))?;
        Ok(Self { cuts, stop, thread: Some(thread) })
    }

    /// Drops all that passes between `broker` and `peer`, or every other broker, without a sign to either side.
    pub fn cut(&self, broker: BrokerId, peer: Option<BrokerId>) {
        self.cuts.send_modify(|cuts| cuts.push(Cut::new(broker, peer)));
    }

    /// Ends the cuts that were made for `broker`, and with them the connections that lost anything. Returns how many
    /// bytes were dropped.
    pub fn heal(&self, broker: BrokerId) -> u64 {
        let mut dropped = 0;
        self.cuts.send_modify(|cuts| {
            dropped = cuts.extract_if(.., |cut| cut.broker == broker).map(|cut| cut.dropped_bytes()).sum();
        });
        dropped
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop.notify_one();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Listens only while the broker does, because a refused dial is how the others learn of its death.
async fn stand_in(route: Route, cuts: watch::Receiver<Cuts>) {
    loop {
        if TcpStream::connect((Ipv4Addr::LOCALHOST, route.bound)).await.is_ok()
            && let Err(error) = accept_until_gone(route, &cuts).await
        {
            tracing::warn!("the proxy cannot take connections on 127.0.0.1:{}: {error}", route.dialled);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn accept_until_gone(route: Route, cuts: &watch::Receiver<Cuts>) -> io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, route.dialled)).await?;
    let gone = Arc::new(Notify::new());
    let accept = async {
        loop {
            let ((dialler, _), cuts, gone) = (listener.accept().await?, cuts.clone(), gone.clone());
            tokio::spawn(async move {
                let outcome = link::relay(dialler, route, cuts).await;
                if outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                    gone.notify_one();
                }
            });
        }
    };
    let death = async {
        gone.notified().await;
        Ok(())
    };
    or(death, accept).await
}
