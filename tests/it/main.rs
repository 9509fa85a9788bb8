//! Tests of whole brokers and clusters, in one binary because linking is slow.

mod bad_input;
mod cleaning;
mod client;
mod commands;
mod data_loss;
mod disk_faults;
mod doctor;
mod failover;
mod fuzz;
mod groups;
mod harness;
mod html_report;
mod kafka;
mod layering;
mod limits;
mod loadgen;
mod membership;
mod monitoring;
mod operations;
mod protocol;
mod replication;
mod sim;
mod start_up;
mod storage;
mod topics;
mod tuning;
