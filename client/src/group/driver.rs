//! Runs a member on a thread and connections of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_wire::group::{HeartbeatResponse, LeaveGroupResponse};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, sleep_until};

use super::member::{Answer, Call, Member, News, Order};
use super::{GroupConfig, round};
use crate::Error;
use crate::cluster::{Cluster, Coordinator};

/// Keeps a broker that refuses the long poll from being asked without a pause.
const WATCH_PAUSE: Duration = Duration::from_millis(10);

/// The consumer's end. If it is dropped before `Order::Leave`, the member stops as if its process had died.
pub(crate) struct Link {
    /// The member takes these as they come.
    orders: UnboundedSender<Order>,
    /// Ends when the member has. It cannot pile up for longer than the max poll interval.
    pub news: UnboundedReceiver<News>,
}

impl Link {
    pub fn open(cluster: &Cluster, config: GroupConfig) -> Result<Self, Error> {
        let ((orders, inbox), (outbox, news)) = (unbounded_channel(), unbounded_channel());
        let coordinator = Arc::new(Coordinator::of_group(cluster.fork(), &config.id));
        let thread = std::thread::Builder::new().name("group member".into()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    runtime.block_on(run(Member::new(config, Instant::now()), coordinator, inbox, outbox));
                    runtime.shutdown_background();
                }
                Err(error) => _ = outbox.send(News::Failed(cannot_start(error))),
            }
        });
        thread.map(|_| Self { orders, news }).map_err(cannot_start)
    }

    pub fn send(&self, order: Order) {
        let _ = self.orders.send(order);
    }
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::Invalid(format!("cannot start the thread of a group's member: {error}"))
}

async fn run(
    mut member: Member,
    coordinator: Arc<Coordinator>,
    mut orders: UnboundedReceiver<Order>,
    news: UnboundedSender<News>,
) {
    let mut calls = JoinSet::new();
    let mut watch = None::<AbortHandle>;
    let mut is_leaving = false;
    loop {
        member.advance(Instant::now());
        while let Some(call) = member.poll_call() {
            let is_watch = matches!(call, Call::Watch(..));
            let task = calls.spawn(make(coordinator.clone(), call));
            if is_watch && let Some(outdated) = watch.replace(task) {
                outdated.abort();
            }
        }
        while let Some(item) = member.poll_news() {
            let _ = news.send(item);
        }
        if member.has_ended() {
            return;
        }
        let deadline = member.deadline();
        tokio::select! {
            order = orders.recv(), if !is_leaving => {
                let Some(order) = order else { return };
                is_leaving = matches!(order, Order::Leave);
                member.handle_order(order, Instant::now());
            }
            Some(answer) = calls.join_next() => match answer {
                Ok(answer) => member.handle_answer(answer, Instant::now()),
                Err(error) => assert!(error.is_cancelled(), "{error}"),
            },
            () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
            else => return,
        }
    }
}

async fn make(coordinator: Arc<Coordinator>, call: Call) -> Answer {
    match call {
        Call::Round(turn, request) => Answer::Round(turn, round::run(&coordinator, request).await),
        Call::Heartbeat(turn, request) => {
            Answer::Heartbeat(turn, coordinator.attempt::<HeartbeatResponse>(request).await.map(drop))
        }
        Call::Commit(turn, request) => Answer::Commit(turn, coordinator.commit(request).await),
        Call::Watch(version, request) => {
            sleep(WATCH_PAUSE).await;
            Answer::Watch(version, coordinator.cluster.metadata(&request).await)
        }
        Call::Leave(request) => {
            if let Err(error) = coordinator.call::<LeaveGroupResponse, _>(request, Ok).await {
                tracing::warn!("cannot leave the group, which will wait for the session timeout: {error}");
            }
            Answer::Left
        }
    }
}
