//! DescribeUserScramCredentials and AlterUserScramCredentials.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_wire::access::{AccessChange, AccessEntry, DescribeAccessRequest, UserCredential, UserInfo};
use millrace_wire::kafka::*;
use millrace_wire::scram::{Credential, ITERATIONS};
use millrace_wire::secret::Secret;
use millrace_wire::{ErrorCode, Refusal};

use super::changes::{self, code_and_message, distinct};
use crate::broker::caller::{Caller, Operation, Resource};

pub async fn describe(
    caller: &Caller,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let mut known = BTreeMap::<_, Vec<_>>::new();
    match caller.describe_access(DescribeAccessRequest { users: true, ..Default::default() }).await {
        Ok(found) => found.users.into_iter().for_each(|UserInfo { user, mechanism, iterations }| {
            let credential = DescribedCredential { mechanism: mechanism as i8, iterations: iterations as i32 };
            known.entry(user).or_default().push(credential);
        }),
        Err(Refusal { code, message }) => {
            return DescribeUserScramCredentialsResponse { code, message: Some(message), ..Default::default() };
        }
    }
    let mut names: Vec<_> = request.users.into_iter().flatten().map(|user| user.name).collect();
    if names.is_empty() {
        names.extend(known.keys().cloned());
    }
    let users = distinct(names, String::clone).into_iter().map(|(user, once)| {
        let (code, cause) = match (once, known.remove(&user)) {
            (Ok(()), Some(credentials)) => return DescribedUser { user, credentials, ..Default::default() },
            (Ok(()), None) => (ErrorCode::RESOURCE_NOT_FOUND, "the user has no credential".to_owned()),
            (Err(refusal), _) => (ErrorCode::DUPLICATE_RESOURCE, refusal.message),
        };
        DescribedUser { user, code, message: Some(cause), credentials: Vec::new() }
    });
    DescribeUserScramCredentialsResponse { users: users.collect(), ..Default::default() }
}

/// All that is asked for one user is done, or none of it.
pub async fn alter(
    caller: &Rc<Caller>,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let named = |user: &String, mechanism| UserCredential {
        user: user.clone(),
        mechanism: mechanism as u8,
        ..Default::default()
    };
    let deletions = request.deletions.iter().map(|it| (named(&it.user, it.mechanism), None));
    let upsertions = request.upsertions.iter().map(|it| (named(&it.user, it.mechanism), Some(it)));
    let (allowed, mut by_user) = (caller.check(Operation::ALTER, Resource::Cluster), BTreeMap::new());
    for (named, upsertion) in deletions.chain(upsertions) {
        let item =
            by_user.entry(named.user.clone()).or_insert_with(|| allowed.clone().map(|()| AccessChange::default()));
        if let Ok(change) = item
            && let Err(refusal) = add(change, named, upsertion)
        {
            *item = Err(refusal);
        }
    }
    let (users, items): (Vec<_>, Vec<_>) = by_user.into_iter().unzip();
    let outcomes = changes::alter_access(caller, items, false).await.into_iter().map(code_and_message);
    let users = users.into_iter().zip(outcomes).map(|(user, (code, message))| AlteredUser { user, code, message });
    AlterUserScramCredentialsResponse { throttle_time_ms: 0, users: users.collect() }
}

fn add(
    change: &mut AccessChange,
    named: UserCredential,
    upsertion: Option<&CredentialUpsertion>,
) -> Result<(), Refusal> {
    let mechanism = named.mechanism()?;
    if change.entries().any(|entry| matches!(entry, AccessEntry::Credential(it) if it.mechanism == named.mechanism)) {
        return Err(ErrorCode::DUPLICATE_RESOURCE.because(format!("the request changes the user's {mechanism} twice")));
    }
    let Some(CredentialUpsertion { iterations, salt, salted_password: Secret(salted_password), .. }) = upsertion else {
        change.remove.push(AccessEntry::Credential(named));
        return Ok(());
    };
    let (iterations, bytes) = (*iterations as u32, mechanism.key_bytes());
    if !ITERATIONS.contains(&iterations) || salted_password.len() != bytes {
        let (least, most) = ITERATIONS.into_inner();
        let cause = format!("{mechanism} needs {least} to {most} iterations, and a salted password of {bytes} bytes");
        return Err(ErrorCode::UNACCEPTABLE_CREDENTIAL.because(cause));
    }
    let credential = Credential::from_salted(mechanism, salt.to_vec(), iterations, salted_password);
    change.set.push(AccessEntry::Credential(UserCredential::new(&named.user, &credential)));
    Ok(())
}
