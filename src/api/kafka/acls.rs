//! DescribeAcls, CreateAcls and DeleteAcls.

use std::rc::Rc;

use millrace_wire::Refusal;
use millrace_wire::access::{AccessChange, AccessEntry, Acl, AclFilter, DescribeAccessRequest};
use millrace_wire::kafka::*;

use super::changes::{self, DEFAULT_TIMEOUT_MS, code_and_message};
use crate::broker::caller::{Caller, Operation, Resource};
use crate::runtime;

fn filter(request: DescribeAclsRequest) -> AclFilter {
    let DescribeAclsRequest { resource_type, name, pattern, principal, host, operation, permission } = request;
    AclFilter { resource_type, name, pattern, principal, host, operation, permission }
}

async fn find(caller: &Caller, filter: AclFilter, catch_up_ms: u32) -> Result<Vec<Acl>, Refusal> {
    let request = DescribeAccessRequest { acls: Some(filter), catch_up_ms, ..Default::default() };
    Ok(caller.describe_access(request).await?.acls)
}

pub async fn describe(caller: &Caller, request: DescribeAclsRequest) -> DescribeAclsResponse {
    let acls = match find(caller, filter(request), 0).await {
        Ok(acls) => acls,
        Err(Refusal { code, message }) => {
            return DescribeAclsResponse { code, message: Some(message), ..Default::default() };
        }
    };
    let described =
        |Acl { principal, host, operation, permission, .. }| DescribedAcl { principal, host, operation, permission };
    let same_resource =
        |a: &Acl, b: &Acl| (a.resource_type, &a.name, a.pattern) == (b.resource_type, &b.name, b.pattern);
    let resources = acls.chunk_by(same_resource).map(|acls| AclResource {
        resource_type: acls[0].resource_type,
        name: acls[0].name.clone(),
        pattern: acls[0].pattern,
        acls: acls.iter().cloned().map(described).collect(),
    });
    DescribeAclsResponse { resources: resources.collect(), ..Default::default() }
}

pub async fn create(caller: &Rc<Caller>, request: CreateAclsRequest) -> CreateAclsResponse {
    let change = |AclCreation { resource_type, name, pattern, principal, host, operation, permission }| {
        let acl = Acl { resource_type, name, pattern, principal, host, operation, permission };
        Ok(AccessChange::setting([AccessEntry::Acl(acl)]))
    };
    let outcomes = changes::alter_access(caller, request.creations.into_iter().map(change).collect(), false).await;
    let results = outcomes.into_iter().map(code_and_message).map(|(code, message)| CreatedAcl { code, message });
    CreateAclsResponse { throttle_time_ms: 0, results: results.collect() }
}

/// An ACL is listed under the first filter that matches it, or a small request could have a huge answer.
pub async fn delete(caller: &Rc<Caller>, request: DeleteAclsRequest) -> DeleteAclsResponse {
    // One that was just made through another broker must not be missed.
    let mut remaining = match caller.check(Operation::ALTER, Resource::Cluster) {
        Ok(()) => find(caller, AclFilter::ANY, DEFAULT_TIMEOUT_MS).await,
        Err(refusal) => Err(refusal),
    };
    let mut matches: Vec<Result<Vec<Acl>, Refusal>> = Vec::new();
    for filter in request.filters.into_iter().map(filter) {
        let acls = remaining.as_mut().map_err(|refusal| refusal.clone());
        matches.push(
            acls.and_then(|acls| filter.check().map(|()| acls.extract_if(.., |it| filter.matches(it)).collect())),
        );
        runtime::yield_if_needed().await;
    }

    let removal = |acl: &Acl| Ok(AccessChange::removing([AccessEntry::Acl(acl.clone())]));
    let removals = matches.iter().flatten().flatten().map(removal).collect();
    let mut outcomes = changes::alter_access(caller, removals, false).await.into_iter().map(code_and_message);
    let deleted = |(Acl { resource_type, name, pattern, principal, host, operation, permission }, (code, message))| {
        DeletedAcl { code, message, resource_type, name, pattern, principal, host, operation, permission }
    };
    let results = matches.into_iter().map(|matched| match matched {
        Ok(acls) => {
            DeletedAcls { acls: acls.into_iter().zip(&mut outcomes).map(deleted).collect(), ..Default::default() }
        }
        Err(Refusal { code, message }) => DeletedAcls { code, message: Some(message), acls: Vec::new() },
    });
    DeleteAclsResponse { throttle_time_ms: 0, results: results.collect() }
}
