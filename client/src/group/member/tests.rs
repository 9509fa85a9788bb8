use futures_lite::future::{block_on, poll_once};
use millrace_wire::{Offset, TopicId};

use super::*;
use crate::{Assignor, Commit, TopicPartition};

fn share(indexes: &[i32]) -> Partitions {
    indexes.iter().map(|&index| TopicPartition::new("t", index)).collect()
}

fn refusal(code: ErrorCode) -> Result<(), Error> {
    Err(code.because("").into())
}

/// A member whose application always polls, and the calls that it has made.
struct Rig {
    member: Member,
    now: Instant,
    calls: Vec<Call>,
    news: Vec<News>,
}

impl Rig {
    /// It has partitions 0 and 1 in generation 1.
    fn new(assignor: Assignor) -> Self {
        let (config, now) = (GroupConfig { assignors: vec![assignor], ..GroupConfig::new("g") }, Instant::now());
        let mut rig = Self { member: Member::new(config, now), now, calls: Vec::new(), news: Vec::new() };
        rig.order(Order::Subscribe(Topics::named(vec!["t".into()]).unwrap()));
        rig.end_round(1, &[0, 1]);
        assert_eq!(std::mem::take(&mut rig.news), [News::Assigned(share(&[0, 1]))]);
        rig
    }

    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.member.advance(self.now);
        self.calls.extend(std::iter::from_fn(|| self.member.poll_call()));
        while let Some(news) = self.member.poll_news() {
            match news {
                News::Nudge => self.member.handle_order(Order::Polled, self.now),
                News::Joined(_) => {}
                news => self.news.push(news),
            }
        }
    }

    fn order(&mut self, order: Order) {
        self.member.handle_order(order, self.now);
        self.pass(0);
    }

    fn answer(&mut self, answer: Answer) {
        self.member.handle_answer(answer, self.now);
        self.pass(0);
    }

    fn take(&mut self, wanted: fn(&Call) -> bool) -> Option<Call> {
        Some(self.calls.remove(self.calls.iter().position(wanted)?))
    }

    fn is_joining(&self) -> bool {
        self.calls.iter().any(|call| matches!(call, Call::Round(..)))
    }

    fn end_round(&mut self, generation: i32, indexes: &[i32]) {
        let Some(Call::Round(turn, request)) = self.take(|it| matches!(it, Call::Round(..))) else { panic!("no join") };
        let member = Membership { member_id: "m".into(), generation, ..request.member };
        self.answer(Answer::Round(turn, Round { member, outcome: Ok(Outcome::Assigned(share(indexes), None)) }));
    }

    fn heartbeat(&mut self, result: Result<(), Error>) {
        self.pass(3);
        let Some(Call::Heartbeat(turn, _)) = self.take(|it| matches!(it, Call::Heartbeat(..))) else { panic!("none") };
        self.answer(Answer::Heartbeat(turn, result));
    }

    fn commit(&mut self, life: u64) -> Commit {
        let (order, commit) = CommitOrder::new([(TopicPartition::new("t", 0), (TopicId(1), Offset(5).into()))].into());
        self.order(Order::Commit { life, order });
        commit
    }

    /// Answers the commit in flight, and returns the generation that it named.
    fn end_commit(&mut self, result: Result<(), Error>) -> Option<i32> {
        let Call::Commit(turn, request) = self.take(|it| matches!(it, Call::Commit(..)))? else { return None };
        self.answer(Answer::Commit(turn, result));
        Some(request.member.generation)
    }
}

#[test]
fn a_member_joins_again_only_after_its_last_commit_and_its_release() {
    let mut rig = Rig::new(Assignor::Range);
    rig.heartbeat(refusal(ErrorCode::REBALANCE_IN_PROGRESS));
    assert_eq!(rig.news, [News::Revoked(share(&[0, 1]))]);
    let commit = rig.commit(0);
    rig.order(Order::Release { life: 0 });
    assert!(!rig.is_joining());
    assert_eq!(rig.end_commit(Ok(())), Some(1));
    assert!(rig.is_joining());
    assert_eq!(block_on(commit), Ok(()));
}

#[test]
fn a_cooperative_member_gives_up_only_what_moves_and_repeats_a_commit_that_its_round_refused() {
    let mut rig = Rig::new(Assignor::CooperativeSticky);
    rig.heartbeat(refusal(ErrorCode::REBALANCE_IN_PROGRESS));
    assert!(rig.is_joining() && rig.news.is_empty());
    let mut commit = rig.commit(0);
    assert_eq!([rig.end_commit(refusal(ErrorCode::ILLEGAL_GENERATION)), rig.end_commit(Ok(()))], [Some(1), None]);
    assert_eq!(block_on(poll_once(&mut commit)), None);
    rig.end_round(2, &[0]);
    assert_eq!(rig.news, [News::Revoked(share(&[1])), News::Assigned(share(&[]))]);
    assert_eq!((rig.end_commit(Ok(())), block_on(commit)), (Some(2), Ok(())));
    rig.order(Order::Release { life: 0 });
    assert!(rig.is_joining());
}

#[test]
fn a_commit_from_before_a_loss_is_never_sent_with_the_new_generation() {
    let mut rig = Rig::new(Assignor::Range);
    rig.heartbeat(refusal(ErrorCode::UNKNOWN_MEMBER_ID));
    rig.end_round(3, &[0]);
    assert_eq!(rig.news, [News::Lost, News::Assigned(share(&[0]))]);
    let stale = rig.commit(0);
    assert_eq!(rig.end_commit(Ok(())), None);
    assert_eq!(block_on(stale).unwrap_err().code(), Some(ErrorCode::ILLEGAL_GENERATION));
}

#[test]
fn a_member_that_cannot_reach_its_coordinator_stops_reading_when_its_session_may_have_ended() {
    let mut rig = Rig::new(Assignor::Range);
    rig.heartbeat(Ok(()));
    for _ in 0..14 {
        rig.heartbeat(Err(Error::Connection("refused".into())));
    }
    assert_eq!(rig.news, []);
    rig.pass(3);
    assert_eq!(rig.news, [News::Lost]);
}

#[test]
fn a_cooperative_member_that_is_removed_during_its_round_stops_reading_at_once() {
    for code in [ErrorCode::UNKNOWN_MEMBER_ID, ErrorCode::FENCED_INSTANCE_ID] {
        let mut rig = Rig::new(Assignor::CooperativeSticky);
        rig.heartbeat(refusal(ErrorCode::REBALANCE_IN_PROGRESS));
        rig.heartbeat(refusal(ErrorCode::ILLEGAL_GENERATION));
        assert!(rig.is_joining() && rig.news.is_empty());
        rig.heartbeat(refusal(code));
        rig.heartbeat(refusal(code));
        assert_eq!(rig.news, [News::Lost]);
    }
}
