//! A new quorum from what is left of an old one.

use std::path::Path;

use millrace_wire::Revision;

use super::cluster::{Cluster, id};
use super::{SESSION_TIMEOUT, ephemeral, seeds, set};
use crate::quorum::{Salvage, Stored};

fn refound(cluster: &mut Cluster, survivor: usize, salvage: Salvage) {
    let broker = &mut cluster.brokers[survivor];
    let address = (id(survivor), broker.settings.endpoint.clone());
    let record = salvage.refound(address, 77, (1000, Revision(100_000)), vec![set("/recovered", 1)]).unwrap();
    broker.stored = Stored::new(0);
    broker.stored.apply(record).unwrap();
}

#[test]
fn old_voters_give_way_to_a_recovered_quorum_even_if_they_have_a_leader() {
    for (seed, survivor) in seeds().flat_map(|seed| [(seed, 2), (seed, 3)]) {
        let mut cluster = Cluster::ready(3, 5, seed);
        for value in 0..30 {
            cluster.write(survivor, vec![set("/a", value), ephemeral(&format!("/e/{value}"))]).unwrap();
        }
        cluster.run_for(SESSION_TIMEOUT);
        cluster.kill(survivor);
        let salvage = Salvage::from_stored(cluster.brokers[survivor].stored.clone()).unwrap();
        refound(&mut cluster, survivor, salvage);
        cluster.write(0, vec![set("/doomed", 1)]).unwrap();

        (cluster.isolated, cluster.connects_all) = ([survivor].into(), false);
        cluster.start(survivor);
        cluster.run_for(SESSION_TIMEOUT * 2);
        cluster.isolated.clear();
        cluster.wait_until(|cluster| cluster.has_voters(&[survivor]));
        cluster.wait_for_sessions();
        for index in 0..5 {
            assert_eq!(cluster.read(index, "/a").unwrap().value, "29");
            assert_eq!(cluster.quorum(index).tree().children("/"), ["a", "recovered"]);
        }
        assert!(cluster.quorum(survivor).context.mirror.strays.is_empty());
        cluster.change_voter(0, 0, true);
        cluster.wait_until(|cluster| cluster.has_voters(&[0, survivor]));
    }
}

#[test]
fn an_export_holds_the_state_and_any_damage_to_it_is_found() {
    let mut cluster = Cluster::ready(1, 2, 0);
    cluster.write(1, vec![set("/a", 1)]).unwrap();
    let (path, export) = (Path::new("export"), cluster.quorum(1).export("/nothing"));
    assert_eq!(Salvage::from_export(path, &export).unwrap().tree(), cluster.quorum(1).tree());
    assert!((0..export.len()).all(|length| Salvage::from_export(path, &export[..length]).is_err()));
}
