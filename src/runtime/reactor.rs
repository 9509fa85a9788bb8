//! The task that does an executor's waiting: for sockets, files, timers and other threads, all on one ring.
//!
//! glommio's own reactor makes a dozen system calls and interrupts the other cores each time that it sleeps, and can
//! go to sleep with tasks ready. This task never leaves glommio's queue, so that reactor never runs.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;

use super::ring::{Ring, Wait};
use super::time::Timers;
use super::usage::Meter;
use super::wake::{self, Inbox};

/// How long tasks may run before timers and sockets get a turn.
const TIME_SLICE: Duration = Duration::from_micros(250);

thread_local! {
    static CURRENT: RefCell<Option<Rc<Reactor>>> = const { RefCell::new(None) };
    static SLICE_END: Cell<Option<Instant>> = const { Cell::new(None) };
}

pub(super) struct Reactor {
    pub ring: Ring,
    pub timers: Timers,
    pub inbox: Arc<Inbox>,
    pub meter: Meter,
}

impl Reactor {
    /// It is this thread's until `stop`.
    pub fn start() -> io::Result<Rc<Self>> {
        let (timers, meter) = Default::default();
        let reactor = Rc::new(Self { ring: Ring::new()?, timers, inbox: Inbox::new()?, meter });
        reactor.inbox.open();
        CURRENT.set(Some(reactor.clone()));
        Ok(reactor)
    }

    pub fn current() -> Rc<Self> {
        CURRENT.with_borrow(Option::clone).expect("this runs on an executor")
    }

    pub fn stop() {
        Inbox::close();
        if let Some(reactor) = CURRENT.take() {
            reactor.ring.drain();
        }
    }

    /// Takes a turn after each round of the other tasks, and sleeps if that round has left none ready.
    pub async fn run(self: Rc<Self>) {
        let mut bell = self.ring.readable(&self.inbox.bell);
        let mut alarm = None;
        while self.inbox.is_open() {
            if bell.has_ended() {
                self.inbox.silence_bell();
                bell = self.ring.readable(&self.inbox.bell);
            }
            self.set_alarm(&mut alarm);
            // Adding to a full ring takes in completions, and perhaps those of these two.
            let is_armed = !bell.has_ended() && alarm.as_ref().is_none_or(|(_, wait)| !wait.has_ended());
            let fell_asleep = (is_armed && !wake::take_queued() && self.inbox.prepare_to_sleep()).then(Instant::now);
            self.ring.exchange(fell_asleep.is_some());
            self.inbox.deliver();
            let now = Instant::now();
            self.meter.asleep.update(|asleep| asleep + (now - fell_asleep.unwrap_or(now)));
            self.timers.wake_due(now);
            SLICE_END.set(Some(now + TIME_SLICE));
            // The queue is in order, so all that has joined it so far runs before the next turn.
            wake::take_queued();
            yield_now().await;
        }
    }

    /// An alarm that is too early stays, since most timers are dropped unfired and setting one is costly.
    fn set_alarm<'a>(&'a self, alarm: &mut Option<(Instant, Wait<'a>)>) {
        alarm.take_if(|(_, wait)| wait.has_ended());
        if let Some(earliest) = self.timers.earliest()
            && alarm.as_ref().is_none_or(|&(at, _)| earliest < at)
        {
            *alarm = Some((earliest, self.ring.alarm(earliest.saturating_duration_since(Instant::now()))));
        }
    }
}

/// Gives way if this executor has gone too long without looking at its timers and sockets. Nearly free otherwise.
pub async fn yield_if_needed() {
    if SLICE_END.get().is_some_and(|end| end <= Instant::now()) {
        yield_now().await;
    }
}
