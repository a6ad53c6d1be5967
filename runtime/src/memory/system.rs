//! What the system says of its memory. Only Linux has these files, and elsewhere nothing is known.

use std::path::{Path, PathBuf};

/// The bytes of the machine, or of the tightest enclosing cgroup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figures {
    pub total: usize,
    /// What can be had now without any process being killed.
    pub available: usize,
}

/// For each version of cgroups, its files for the limit and the use, and what its `memory.stat` calls
/// the cached files, which the kernel drops under pressure.
type Hierarchy = ([&'static str; 2], [&'static str; 2]);

const UNIFIED: Hierarchy = (["memory.max", "memory.current"], ["active_file", "inactive_file"]);
const LEGACY: Hierarchy = (
    ["memory.limit_in_bytes", "memory.usage_in_bytes"],
    ["total_active_file", "total_inactive_file"],
);

/// `root` is that of the file system.
pub fn figures(root: &Path) -> Option<Figures> {
    let meminfo = read(&root.join("proc/meminfo"));
    let bytes = |name| Some(field(&meminfo, name)?.saturating_mul(1024));
    let total = bytes("MemTotal:")?;
    let available =
        bytes("MemAvailable:").unwrap_or(total).saturating_add(bytes("SwapFree:").unwrap_or(0));
    let mut all = Figures { total, available };
    let mounts = root.join("sys/fs/cgroup");
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (hierarchy, mount, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (UNIFIED, mounts.clone(), group),
            [_, controllers, group] if has_memory(controllers) => {
                (LEGACY, legacy_mount(&mounts), group)
            }
            _ => continue,
        };
        for folder in Path::new(group.trim_start_matches('/')).ancestors() {
            if let Some(own) = of_cgroup(&mount.join(folder), hierarchy) {
                all.total = all.total.min(own.total);
                all.available = all.available.min(own.available);
            }
        }
    }
    Some(all)
}

fn has_memory(controllers: &str) -> bool {
    controllers.split(',').any(|controller| controller == "memory")
}

/// A hierarchy's folder is named for all of its controllers, in any order.
fn legacy_mount(mounts: &Path) -> PathBuf {
    let mut entries = mounts.read_dir().into_iter().flatten().flatten();
    let shared = entries.find(|entry| entry.file_name().to_str().is_some_and(has_memory));
    shared.map_or_else(|| mounts.join("memory"), |entry| entry.path())
}

fn of_cgroup(folder: &Path, ([limit, usage], cached): Hierarchy) -> Option<Figures> {
    let number = |name| read(&folder.join(name)).trim().parse::<usize>().ok();
    let (total, stat) = (number(limit)?, read(&folder.join("memory.stat")));
    let cached = cached.into_iter().filter_map(|name| field(&stat, name));
    let used = cached.fold(number(usage).unwrap_or(0), usize::saturating_sub);
    Some(Figures { total, available: total.saturating_sub(used) })
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The number after the word `name`.
fn field(text: &str, name: &str) -> Option<usize> {
    text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: (&str, &str) =
        ("proc/meminfo", "MemTotal: 1000 kB\nMemAvailable:  600 kB\nSwapFree: 100 kB\n");

    fn with_files(files: &[(&str, &str)]) -> Option<(usize, usize)> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        figures(root.path()).map(|all| (all.total, all.available))
    }

    #[test]
    fn another_system_gives_no_figures() {
        assert_eq!(with_files(&[]), None);
    }

    #[test]
    fn free_swap_is_available() {
        assert_eq!(with_files(&[MEMINFO]), Some((1000 << 10, 700 << 10)));
    }

    #[test]
    fn the_tightest_cgroup_decides_and_its_cached_files_are_available() {
        let unified = [
            MEMINFO,
            ("proc/self/cgroup", "0::/outer/inner\n"),
            ("sys/fs/cgroup/outer/inner/memory.max", "max\n"),
            ("sys/fs/cgroup/outer/memory.max", "5000\n"),
            ("sys/fs/cgroup/outer/memory.current", "4500\n"),
            ("sys/fs/cgroup/outer/memory.stat", "anon 9\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(with_files(&unified), Some((5000, 1000)));
        let legacy = [
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "4500\n"),
            ("sys/fs/cgroup/memory/job/memory.stat", "active_file 7\ntotal_active_file 200\n"),
        ];
        assert_eq!(with_files(&legacy), Some((5000, 700)));
    }

    #[test]
    fn a_legacy_hierarchy_may_have_other_controllers_too() {
        for mount in ["memory", "cpu,memory", "memory,cpu"] {
            let limit = format!("sys/fs/cgroup/{mount}/job/memory.limit_in_bytes");
            let files = [MEMINFO, ("proc/self/cgroup", "4:cpu,memory:/job\n"), (&limit, "5000\n")];
            assert_eq!(with_files(&files), Some((5000, 5000)), "{mount}");
        }
    }
}
