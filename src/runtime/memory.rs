//! How much memory the process may use.

use std::fs;
use std::path::Path;

/// The machine's, or less if a cgroup says so.
pub fn available_bytes() -> usize {
    let system = rustix::system::sysinfo();
    let physical = (system.totalram as usize).saturating_mul(system.mem_unit as usize);
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(&membership, Path::new("/sys/fs/cgroup")).map_or(physical, |limit| limit.min(physical))
}

/// The lowest limit from the process's own group up to the root. A container may be shown only that root.
fn cgroup_limit(membership: &str, mount: &Path) -> Option<usize> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let (root, group, files) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (mount.to_owned(), group, &["memory.max", "memory.high"][..]),
            [_, "memory", group] => (mount.join("memory"), group, &["memory.limit_in_bytes"][..]),
            _ => continue,
        };
        for dir in Path::new(group.trim_start_matches('/')).ancestors() {
            let read = |file| fs::read_to_string(root.join(dir).join(file)).ok()?.trim().parse::<usize>().ok();
            limits.extend(files.iter().filter_map(read));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(membership: &str, files: &[(&str, &str)]) -> Option<usize> {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        cgroup_limit(membership, mount.path())
    }

    #[test]
    fn the_lowest_limit_above_the_process_holds_in_either_version_of_cgroups() {
        let unified = [("a/b/memory.max", "max\n"), ("a/memory.max", "700\n"), ("c/memory.max", "1\n")];
        assert_eq!(limit("0::/a/b\n", &unified), Some(700));
        assert_eq!(limit("0::/\n", &[("memory.max", "900\n"), ("memory.high", "800\n")]), Some(800));
        assert_eq!(limit("5:cpu:/x\n4:memory:/docker/1\n", &[("memory/memory.limit_in_bytes", "600\n")]), Some(600));
        assert_eq!(limit("0::/\n", &[("memory.max", "max\n")]), None);
    }
}
