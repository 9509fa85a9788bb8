//! The brokers' logs, stamped with virtual time and the broker that is running.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::Writer;

thread_local!(static CURRENT: Cell<(Duration, usize)> = const { Cell::new((Duration::ZERO, 0)) });

pub fn enter(time: Duration, broker: usize) {
    CURRENT.set((time, broker));
}

/// Prints this thread's logs until the guard is dropped.
pub fn show() -> DefaultGuard {
    let stamp: fn(&mut Writer) -> fmt::Result = |out| {
        let (time, broker) = CURRENT.get();
        write!(out, "{:8.4} broker {broker}", time.as_secs_f64())
    };
    let builder = tracing_subscriber::fmt().with_timer(stamp).with_target(false).with_test_writer();
    tracing::subscriber::set_default(builder.with_max_level(tracing::Level::DEBUG).finish())
}
