//! Whether the reads and writes of one register are linearizable, judged only from when each began and ended.
//!
//! No value is written twice, so a write and the reads of its value must take effect together, with no other write
//! between them. An order exists unless two such runs must each come before the other (Gibbons and Korach, 1997).

use std::collections::BTreeMap;

pub const FIRST_VALUE: u64 = 0;

/// A write and the reads of its value. Times count the beginnings and ends of operations.
#[derive(Clone, Copy, Debug)]
struct Run {
    /// A write that is never acknowledged may take effect at any later time, or not at all.
    first_end: u64,
    last_beginning: u64,
}

pub struct Register {
    time: u64,
    runs: BTreeMap<u64, Run>,
    /// When each unanswered operation began, by token.
    open: BTreeMap<u64, u64>,
    pub writes: u64,
    pub reads: u64,
}

impl Default for Register {
    fn default() -> Self {
        let runs = BTreeMap::from([(FIRST_VALUE, Run { first_end: 0, last_beginning: 0 })]);
        Self { time: 0, runs, open: BTreeMap::new(), writes: 0, reads: 0 }
    }
}

impl Register {
    pub fn is_awaiting(&self, token: u64) -> bool {
        self.open.contains_key(&token)
    }

    pub fn begin_read(&mut self, token: u64) {
        self.time += 1;
        self.open.insert(token, self.time);
    }

    /// Its value is its token.
    pub fn begin_write(&mut self, token: u64) {
        self.begin_read(token);
        self.runs.insert(token, Run { first_end: u64::MAX, last_beginning: self.time });
    }

    pub fn end_write(&mut self, token: u64) {
        self.writes += 1;
        self.end(token, token);
    }

    pub fn end_read(&mut self, token: u64, value: u64) {
        self.reads += 1;
        self.end(token, value);
    }

    fn end(&mut self, token: u64, value: u64) {
        self.time += 1;
        let began = self.open.remove(&token).expect("the operation has begun");
        let Some(run) = self.runs.get_mut(&value) else { panic!("the quorum shows {value}, which nobody wrote") };
        *run = Run { first_end: run.first_end.min(self.time), last_beginning: run.last_beginning.max(began) };
        let run = *run;
        for (&other, its) in &self.runs {
            let is_cycle = run.first_end < its.last_beginning && its.first_end < run.last_beginning;
            assert!(
                other == value || !is_cycle,
                "the quorum is not linearizable: the value {value} came both before and after {other}"
            );
        }
    }
}

#[test]
fn writes_that_overlap_or_go_unanswered_may_take_effect_in_any_order() {
    let mut register = Register::default();
    [1, 2, 3].into_iter().for_each(|value| register.begin_write(value));
    [1, 2].into_iter().for_each(|value| register.end_write(value));
    for (token, value) in [(4, 1), (5, 3)] {
        register.begin_read(token);
        register.end_read(token, value);
    }
}

#[test]
#[should_panic(expected = "not linearizable")]
fn a_read_may_not_go_back_behind_an_earlier_read() {
    let mut register = Register::default();
    register.begin_write(1);
    for (token, value) in [(2, 1), (3, FIRST_VALUE)] {
        register.begin_read(token);
        register.end_read(token, value);
    }
}
