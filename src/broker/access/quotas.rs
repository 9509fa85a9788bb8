//! The quotas, and which of them applies to a client.

use std::collections::BTreeMap;

use millrace_wire::access::{Direction, Quota, QuotaEntity};

const DEFAULT: Option<&str> = Some("");

#[derive(Clone, Debug, Default)]
pub struct Quotas(BTreeMap<(QuotaEntity, Direction), u64>);

/// Clients with equal limits share one rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit<'a> {
    /// The client's own names, as far as its quota tells clients apart by them.
    pub user: Option<&'a str>,
    pub client_id: Option<&'a str>,
    pub direction: Direction,
    pub bytes_per_second: u64,
}

impl Quotas {
    pub fn insert(&mut self, quota: &Quota) {
        self.0.insert((quota.entity.clone(), quota.direction), quota.bytes_per_second);
    }

    pub fn remove(&mut self, quota: &Quota) {
        self.0.remove(&(quota.entity.clone(), quota.direction));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn all(&self) -> Vec<Quota> {
        let quota = |((entity, direction), &bytes_per_second): (&(QuotaEntity, Direction), _)| Quota {
            entity: entity.clone(),
            direction: *direction,
            bytes_per_second,
        };
        self.0.iter().map(quota).collect()
    }

    /// The most specific quota decides, as in Kafka: first by its user, then by its client id.
    pub fn limit<'a>(&self, user: &'a str, client_id: &'a str, direction: Direction) -> Option<Limit<'a>> {
        let entities = [Some(user), DEFAULT, None].map(|user| [Some(client_id), DEFAULT, None].map(|id| (user, id)));
        entities.into_iter().flatten().find_map(|(by_user, by_client)| {
            let entity = QuotaEntity { user: by_user.map(str::to_owned), client_id: by_client.map(str::to_owned) };
            let bytes_per_second = *self.0.get(&(entity, direction))?;
            let (user, client_id) = (by_user.and(Some(user)), by_client.and(Some(client_id)));
            Some(Limit { user, client_id, direction, bytes_per_second })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_apply_in_kafkas_order_and_a_default_is_for_each_by_itself() {
        let (ann, app) = (Some("ann"), Some("app"));
        let order = [
            (ann, app),
            (ann, DEFAULT),
            (ann, None),
            (DEFAULT, app),
            (DEFAULT, DEFAULT),
            (DEFAULT, None),
            (None, app),
            (None, DEFAULT),
        ];
        let quota = |((user, client_id), bytes_per_second): ((Option<&str>, Option<&str>), u64)| Quota {
            entity: QuotaEntity { user: user.map(Into::into), client_id: client_id.map(Into::into) },
            direction: Direction::FETCH,
            bytes_per_second,
        };
        let (listed, mut quotas): (Vec<_>, _) = (order.into_iter().zip(1..).map(quota).collect(), Quotas::default());
        listed.iter().for_each(|quota| quotas.insert(quota));
        assert_eq!(quotas.limit("ann", "app", Direction::PRODUCE), None);
        for (quota, (user, client_id)) in listed.iter().zip(order) {
            let limit = quotas.limit("ann", "app", Direction::FETCH).unwrap();
            let expected = (quota.bytes_per_second, user.and(ann), client_id.and(app));
            assert_eq!((limit.bytes_per_second, limit.user, limit.client_id), expected);
            quotas.remove(quota);
        }
        assert_eq!(quotas.limit("ann", "app", Direction::FETCH), None);
    }
}
