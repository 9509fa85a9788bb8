//! The kernel's settings, from /proc and /sys. Whatever a container or a virtual machine hides is None or empty.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub governors: BTreeSet<String>,
    /// For each network card, the CPUs that take each of its interrupts, written as `3` or `0-7`.
    pub interrupts: BTreeMap<String, Vec<String>>,
    /// How far TCP may grow a socket's buffers.
    pub receive_buffer_bytes: Option<u64>,
    pub send_buffer_bytes: Option<u64>,
    pub pipe_max_bytes: Option<u64>,
    /// For all of one user's pipes. 0 is no limit.
    pub pipe_user_pages: Option<u64>,
    pub has_swap: bool,
    pub swappiness: Option<u64>,
}

impl Settings {
    pub(super) fn read(root: &Path) -> Self {
        let sysctl = |name: &str| text(root.join("proc/sys").join(name))?.split_whitespace().last()?.parse().ok();
        let policies = entries(root.join("sys/devices/system/cpu/cpufreq"));
        let cards = entries(root.join("sys/class/net")).map(|card| (name(&card), interrupts(root, &card)));
        Self {
            governors: policies.filter_map(|policy| text(policy.join("scaling_governor"))).collect(),
            interrupts: cards.filter(|(_, cpus)| !cpus.is_empty()).collect(),
            receive_buffer_bytes: sysctl("net/ipv4/tcp_rmem"),
            send_buffer_bytes: sysctl("net/ipv4/tcp_wmem"),
            pipe_max_bytes: sysctl("fs/pipe-max-size"),
            pipe_user_pages: sysctl("fs/pipe-user-pages-soft"),
            has_swap: text(root.join("proc/swaps")).is_some_and(|table| table.lines().count() > 1),
            swappiness: sysctl("vm/swappiness"),
        }
    }
}

fn interrupts(root: &Path, card: &Path) -> Vec<String> {
    // A virtio card's interrupts belong to the PCI device above it.
    let places = ["device/msi_irqs", "device/../msi_irqs"].map(|place| card.join(place));
    let numbers = places.into_iter().find(|place| place.is_dir()).into_iter().flat_map(entries);
    let cpus = |number: PathBuf| {
        let irq = root.join("proc/irq").join(name(&number));
        text(irq.join("effective_affinity_list")).or_else(|| text(irq.join("smp_affinity_list")))
    };
    numbers.filter_map(cpus).filter(|cpus| !cpus.is_empty()).collect()
}

fn entries(dir: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn text(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_where_the_kernel_shows_them_and_may_be_absent() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(Settings::read(root.path()), Settings::default());
        for (path, text) in [
            ("proc/sys/net/ipv4/tcp_rmem", "4096\t131072\t6291456\n"),
            ("proc/sys/vm/swappiness", "nonsense"),
            ("proc/swaps", "Filename Type\n/swap file\n"),
            ("proc/irq/37/effective_affinity_list", "1\n"),
            ("sys/class/net/eth0/device/msi_irqs/37", "msix"),
            ("sys/class/net/lo/mtu", "65536"),
            ("sys/devices/system/cpu/cpufreq/policy0/scaling_governor", "powersave\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let expected = Settings {
            governors: ["powersave".to_owned()].into(),
            interrupts: [("eth0".to_owned(), vec!["1".to_owned()])].into(),
            receive_buffer_bytes: Some(6 << 20),
            has_swap: true,
            ..Settings::default()
        };
        assert_eq!(Settings::read(root.path()), expected);
    }
}
