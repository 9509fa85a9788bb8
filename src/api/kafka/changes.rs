//! What the requests that change the cluster share: each has items, which succeed or fail one by one.

use std::hash::Hash;
use std::rc::Rc;
use std::time::Instant;

use millrace_wire::access::AccessChange;
use millrace_wire::admin::{AdminRequest, AdminResult};
use millrace_wire::{ErrorCode, Refusal};
use rustc_hash::FxHashMap;

use crate::broker::caller::Caller;
use crate::broker::ops::deadline_in;

/// For a request without a timeout, whose client still needs to hear of errors.
pub const DEFAULT_TIMEOUT_MS: u32 = 30_000;
/// The controller takes no more at once.
const ITEMS_PER_REQUEST: usize = 10_000;

pub type Outcome = Result<(), Refusal>;

pub fn deadline(timeout_ms: i32) -> Instant {
    deadline_in(if timeout_ms > 0 { timeout_ms as u32 } else { DEFAULT_TIMEOUT_MS })
}

/// The first item with each key, which is refused if there was another.
pub fn distinct<T, K: Hash + Eq>(items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<(T, Outcome)> {
    let mut mentions = FxHashMap::<K, usize>::default();
    items.iter().for_each(|item| *mentions.entry(key(item)).or_default() += 1);
    let judge = |item| match mentions.remove(&key(&item))? {
        1 => Some((item, Ok(()))),
        _ => Some((item, Err(ErrorCode::INVALID_REQUEST.because("the request names this more than once")))),
    };
    items.into_iter().filter_map(judge).collect()
}

pub async fn ask(caller: &Rc<Caller>, request: AdminRequest, deadline: Instant) -> Result<Vec<AdminResult>, Refusal> {
    Ok(caller.administer(request, deadline).await?.results)
}

/// Asks the controller for the items that are not refused yet, and returns an outcome for every item.
pub async fn make<T>(
    caller: &Rc<Caller>,
    items: Vec<Result<T, Refusal>>,
    timeout_ms: i32,
    request: impl Fn(Vec<T>) -> AdminRequest,
) -> Vec<Outcome> {
    let (deadline, mut asked) = (deadline(timeout_ms), Vec::new());
    let mut outcomes: Vec<Outcome> = items.into_iter().map(|item| item.map(|item| asked.push(item))).collect();
    let mut open: Vec<_> = outcomes.iter_mut().filter(|outcome| outcome.is_ok()).collect();
    let unanswered = || Err(ErrorCode::UNKNOWN_SERVER_ERROR.because("the controller's answer left this out"));
    for part in open.chunks_mut(ITEMS_PER_REQUEST) {
        let results = ask(caller, request(asked.drain(..part.len()).collect()), deadline).await;
        for (index, outcome) in part.iter_mut().enumerate() {
            **outcome = match &results {
                Ok(results) => results.get(index).map_or_else(unanswered, AdminResult::outcome),
                Err(refusal) => Err(refusal.clone()),
            };
        }
    }
    outcomes
}

pub async fn alter_access(
    caller: &Rc<Caller>,
    items: Vec<Result<AccessChange, Refusal>>,
    validate_only: bool,
) -> Vec<Outcome> {
    make(caller, items, 0, |alter_access| AdminRequest { alter_access, validate_only, ..Default::default() }).await
}

pub fn code_and_message(outcome: Outcome) -> (ErrorCode, Option<String>) {
    outcome.map_or_else(|Refusal { code, message }| (code, Some(message)), |()| (ErrorCode::NONE, None))
}
