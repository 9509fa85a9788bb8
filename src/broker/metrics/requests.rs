//! How long requests take, for each type in the two protocols' own lists.

use std::time::Duration;

use millrace_wire::client::Request;
use millrace_wire::kafka::APIS;

use crate::runtime::Histogram;

/// A place in the native list, or past it in Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestType(u16);

impl RequestType {
    const COUNT: usize = Request::KINDS.len() + APIS.len();

    pub fn native(kind: u16) -> Option<Self> {
        Request::KINDS.iter().position(|&(known, _)| known == kind).map(|place| Self(place as u16))
    }

    pub fn kafka(key: i16) -> Option<Self> {
        APIS.iter().position(|api| api.key == key).map(|place| Self((Request::KINDS.len() + place) as u16))
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u16).map(Self)
    }

    /// Of its protocol, and its own.
    pub(super) fn names(self) -> (&'static str, &'static str) {
        match usize::from(self.0).checked_sub(Request::KINDS.len()) {
            None => ("native", Request::KINDS[usize::from(self.0)].1),
            Some(place) => ("kafka", APIS[place].name),
        }
    }
}

#[derive(Clone)]
pub struct Requests(Vec<Histogram>);

impl Default for Requests {
    fn default() -> Self {
        Self(vec![Histogram::default(); RequestType::COUNT])
    }
}

impl Requests {
    pub fn record(&mut self, request: RequestType, took: Duration) {
        self.0[usize::from(request.0)].record(took);
    }

    pub(super) fn of(&self, request: RequestType) -> &Histogram {
        &self.0[usize::from(request.0)]
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::Message;

    use super::*;

    #[test]
    fn every_request_of_both_protocols_has_a_type_with_its_name() {
        for request in Request::samples() {
            let (protocol, name) = RequestType::native(request.kind()).unwrap().names();
            assert!(protocol == "native" && format!("{request:?}").starts_with(&format!("{name}(")), "{name}");
        }
        APIS.iter().for_each(|api| assert_eq!(RequestType::kafka(api.key).unwrap().names(), ("kafka", api.name)));
        assert_eq!([RequestType::native(u16::MAX), RequestType::kafka(-1)], [None; 2]);
    }
}
