//! A seeded simulator: the production quorum, controller, replicas and coordinators, with clients, on virtual
//! clocks, network and disks. `docs/simulator.md` describes it.

// The cluster.
mod calls;
mod clock;
mod coordinator;
mod events;
mod machine;
mod network;
mod shard;
mod trace;
mod world;

// What is done to it, and what judges it.
mod audit;
mod chaos;
mod checks;
mod consumer;
mod faults;
mod member;
mod operator;
mod producer;
mod scribe;
mod transactor;

// The tests.
mod admin;
mod failover;
mod groups;
mod moves;
mod operations;
mod seeds;
mod shutdown;
mod transactions;
