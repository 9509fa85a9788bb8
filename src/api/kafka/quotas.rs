//! DescribeClientQuotas and AlterClientQuotas.

use std::collections::BTreeSet;
use std::rc::Rc;

use millrace_wire::access::{AccessChange, AccessEntry, DescribeAccessRequest, Direction, Quota, QuotaEntity};
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, Refusal};

use super::changes::{self, code_and_message, distinct};
use crate::broker::caller::{Caller, Operation, Resource};

const KEYS: [(&str, Direction); 2] = [(PRODUCER_BYTE_RATE, Direction::PRODUCE), (CONSUMER_BYTE_RATE, Direction::FETCH)];
const TYPES: [&str; 2] = [USER_ENTITY, CLIENT_ID_ENTITY];

fn invalid(cause: impl Into<String>) -> Refusal {
    ErrorCode::INVALID_REQUEST.because(cause)
}

/// The item for the user and the item for the client id.
fn by_type<T>(items: &[T], entity_type: impl Fn(&T) -> &str) -> Result<[Option<&T>; 2], Refusal> {
    let found = TYPES.map(|wanted| items.iter().find(|item| entity_type(item) == wanted));
    if found.iter().flatten().count() < items.len() {
        return Err(invalid("the only types of entity are user and client-id, and each is named at most once"));
    }
    Ok(found)
}

pub async fn describe(caller: &Caller, request: DescribeClientQuotasRequest) -> DescribeClientQuotasResponse {
    // Kafka's tools ask for the quotas of addresses too, of which there are none.
    let is_about_addresses = matches!(&request.components[..], [only] if only.entity_type == "ip");
    let found = caller.describe_access(DescribeAccessRequest { quotas: true, ..Default::default() }).await;
    match found.and_then(|found| if is_about_addresses { Ok(Vec::new()) } else { select(found.quotas, &request) }) {
        Ok(entries) => DescribeClientQuotasResponse { entries: Some(entries), ..Default::default() },
        Err(Refusal { code, message }) => {
            DescribeClientQuotasResponse { code, message: Some(message), ..Default::default() }
        }
    }
}

fn select(mut quotas: Vec<Quota>, request: &DescribeClientQuotasRequest) -> Result<Vec<DescribedQuotas>, Refusal> {
    let components = by_type(&request.components, |component| &component.entity_type)?;
    let is_valid = |it: &&QuotaComponent| {
        matches!((it.match_type, &it.name), (MATCH_NAME, Some(_)) | (MATCH_DEFAULT | MATCH_ANY, None))
    };
    if !components.iter().flatten().all(is_valid) {
        return Err(invalid("a component has the match type 0 and a name, or the type 1 or 2 and none"));
    }
    let fits = |(component, name): (Option<&QuotaComponent>, &Option<String>)| match (component, name) {
        (None, name) => name.is_none() || !request.strict,
        (Some(_), None) => false,
        (Some(it), Some(name)) => it.match_type == MATCH_ANY || it.name.as_deref().unwrap_or_default() == name,
    };
    quotas.retain(|Quota { entity, .. }| components.into_iter().zip([&entity.user, &entity.client_id]).all(fits));

    let part = |(entity_type, name): (&str, Option<String>)| {
        Some(EntityPart { entity_type: entity_type.to_owned(), name: Some(name?).filter(|name| !name.is_empty()) })
    };
    let value = |quota: &Quota| {
        let (key, _) = KEYS.into_iter().find(|(_, direction)| *direction == quota.direction)?;
        Some(QuotaValue { key: key.to_owned(), value: (quota.bytes_per_second as f64).into() })
    };
    let described = quotas.chunk_by(|one, other| one.entity == other.entity).map(|quotas| {
        let QuotaEntity { user, client_id } = quotas[0].entity.clone();
        let entity = TYPES.into_iter().zip([user, client_id]).filter_map(part).collect();
        DescribedQuotas { entity, values: quotas.iter().filter_map(value).collect() }
    });
    Ok(described.collect())
}

pub async fn alter(caller: &Rc<Caller>, request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
    let allowed = caller.check(Operation::ALTER_CONFIGS, Resource::Cluster);
    let key = |it: &QuotaAlteration| {
        it.entity.iter().map(|part| (part.entity_type.clone(), part.name.clone())).collect::<BTreeSet<_>>()
    };
    let entries = distinct(request.entries, key);
    let items = entries.iter().map(|(entry, once)| allowed.clone().and(once.clone()).and_then(|()| change(entry)));
    let outcomes = changes::alter_access(caller, items.collect(), request.validate_only).await;
    let entries = entries.into_iter().zip(outcomes.into_iter().map(code_and_message));
    let entries = entries.map(|((entry, _), (code, message))| AlteredQuotas { code, message, entity: entry.entity });
    AlterClientQuotasResponse { throttle_time_ms: 0, entries: entries.collect() }
}

fn change(QuotaAlteration { entity, edits }: &QuotaAlteration) -> Result<AccessChange, Refusal> {
    if entity.iter().any(|part| part.name.as_deref() == Some("")) {
        return Err(invalid("a name cannot be empty: give null for the default"));
    }
    let [user, client_id] =
        by_type(entity, |part| &part.entity_type)?.map(|it| Some(it?.name.clone().unwrap_or_default()));
    let (entity, mut change) = (QuotaEntity { user, client_id }, AccessChange::default());
    for (position, QuotaEdit { key, value, remove }) in edits.iter().enumerate() {
        let unknown = || invalid(format!("the only quotas are {PRODUCER_BYTE_RATE} and {CONSUMER_BYTE_RATE}"));
        let ((_, direction), rate) = (KEYS.into_iter().find(|it| it.0 == key).ok_or_else(unknown)?, f64::from(*value));
        if edits[..position].iter().any(|earlier| earlier.key == *key) {
            return Err(invalid(format!("{key} is given twice")));
        } else if !(*remove || ((1.0..=i64::MAX as f64).contains(&rate) && rate.fract() == 0.0)) {
            return Err(invalid(format!("{key} must be a whole number, and at least 1")));
        }
        let quota = AccessEntry::Quota(Quota { entity: entity.clone(), direction, bytes_per_second: rate as u64 });
        if *remove { &mut change.remove } else { &mut change.set }.push(quota);
    }
    if change.is_empty() { Err(invalid("the entry changes nothing")) } else { Ok(change) }
}
