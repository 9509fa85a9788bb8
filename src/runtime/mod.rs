//! The operating system and the executor. No other module in the broker names glommio, io_uring, libc or `unsafe`.

mod budget;
mod chunk;
mod executor;
pub mod framed;
mod histogram;
pub mod logging;
pub mod memory;
pub mod net;
mod notify;
pub mod probe;
pub mod process;
mod reactor;
mod ring;
mod splice;
pub mod survey;
mod time;
mod tls;
pub mod usage;
mod wake;
mod workers;

pub use budget::{Budget, Permit};
pub use chunk::{Chunk, FileRange};
pub use executor::{Executor, Task, block_on, spawn, spawn_executor, unblock, unblock_gently, yield_now};
pub use histogram::Histogram;
pub use notify::Notify;
pub use reactor::yield_if_needed;
pub use time::{Elapsed, sleep, sleep_until, timeout, timeout_at};
pub use workers::Workers;

pub mod disk;
