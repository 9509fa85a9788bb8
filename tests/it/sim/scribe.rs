//! A client that uses one node of the quorum as a register. It writes and reads through any broker, and never waits.

use millrace::broker::link::{ControlReply, ControlRequest, ControlResult};
use millrace::controller::nodes::{self, ConfigNode};

use super::checks::FIRST_VALUE;
use super::events::{Event, ms};
use super::operator::configure;
use super::world::{World, new_topic};

/// The register is a setting of a topic, and one that nothing in the simulator acts on.
const TOPIC: &str = "register";
const SETTING: &str = "retention.ms";

impl World {
    pub fn create_register(&mut self) {
        self.create(new_topic(TOPIC, 1, 3, &[(SETTING, &FIRST_VALUE.to_string())]));
    }

    pub fn start_scribe(&mut self) {
        self.create_register();
        self.schedule.after(ms(1), Event::ScribeTurn);
    }

    pub fn run_scribe(&mut self) {
        let pause = ms(self.schedule.random.u64(1..200));
        self.schedule.after(pause, Event::ScribeTurn);
        let broker = self.schedule.random.usize(..self.machines.len());
        if self.machines[broker].running().is_some() {
            _ = if self.schedule.chance(0.4) { self.write_register(broker) } else { self.read_register(broker) };
        }
    }

    /// Returns the request's token, which is also the value.
    pub fn write_register(&mut self, broker: usize) -> u64 {
        let token = self.next_token();
        self.history.register.begin_write(token);
        let request = configure(Some(TOPIC), &[(SETTING, &token.to_string())]);
        self.submit_as(token, broker, ControlRequest::Admin(request), ms(1000));
        token
    }

    pub fn read_register(&mut self, broker: usize) -> u64 {
        let token = self.next_token();
        self.history.register.begin_read(token);
        self.submit_as(token, broker, ControlRequest::QuorumRead(nodes::child(nodes::TOPIC_CONFIGS, TOPIC)), ms(1000));
        token
    }

    /// Takes the reply to any request.
    pub fn answer_scribe(&mut self, token: u64, result: &ControlResult) {
        let register = &mut self.history.register;
        match result {
            _ if !register.is_awaiting(token) => {}
            Ok(ControlReply::Admin(response)) => {
                response.results[0].outcome().expect("the register takes any number");
                register.end_write(token);
            }
            Ok(ControlReply::QuorumRead(read)) => {
                let node: ConfigNode = serde_json::from_str(read.value.as_deref().unwrap()).unwrap();
                register.end_read(token, node.config[SETTING].parse().unwrap());
            }
            other => {
                assert!(other.as_ref().is_err_and(|refusal| refusal.code.is_retriable()), "the register: {other:?}")
            }
        }
    }
}
