//! Compiled kernels on disk, shared by processes. Whatever goes wrong here costs only a compilation.
//!
//! A file holds its whole recipe (compiler, options and source), the image, and a checksum. So the
//! hash in its name may collide, or change with Rust's version, without a wrong image being used.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use cantus_runtime::sort_by;

/// Beyond this many bytes the oldest files go.
const BUDGET: u64 = 256 << 20;
/// The folder is measured at a process's first write, and again after this many.
const WRITES_BETWEEN_PRUNINGS: usize = 64;

pub struct DiskCache {
    folder: PathBuf,
    budget: u64,
    /// Relaxed: it only paces the prunings.
    writes: AtomicUsize,
}

impl DiskCache {
    /// The one under `CANTUS_CACHE_DIR`, or else under the user's cache folder if there is one.
    pub fn of_user() -> Option<Self> {
        let var = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let root = var("CANTUS_CACHE_DIR").or_else(|| {
            let caches = var("XDG_CACHE_HOME").or_else(|| var("LOCALAPPDATA"));
            Some(caches.or_else(|| Some(var("HOME")?.join(".cache")))?.join("cantus"))
        })?;
        Some(Self::new(root.join("kernels")))
    }

    fn new(folder: PathBuf) -> Self {
        Self { folder, budget: BUDGET, writes: AtomicUsize::new(0) }
    }

    pub fn get(&self, recipe: &str) -> Option<Vec<u8>> {
        let file = fs::read(self.path(recipe)).ok()?;
        let rest = file.strip_prefix(recipe.as_bytes())?.strip_prefix(&[0])?;
        let (image, checksum) = rest.split_last_chunk()?;
        (hash(image).to_le_bytes() == *checksum).then(|| image.to_vec())
    }

    pub fn put(&self, recipe: &str, image: &[u8]) {
        let path = self.path(recipe);
        // Containers that share the folder may also share a process id.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let draft = path.with_extension(format!("{}-{now}", std::process::id()));
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.folder)?;
            let parts = [recipe.as_bytes(), &[0], image, &hash(image).to_le_bytes()];
            fs::File::create_new(&draft)?.write_all(&parts.concat())?;
            fs::rename(&draft, &path)
        };
        if write().is_err() {
            let _ = fs::remove_file(&draft);
        }
        if self.writes.fetch_add(1, Ordering::Relaxed).is_multiple_of(WRITES_BETWEEN_PRUNINGS) {
            self.prune();
        }
    }

    /// Only files that are named as images or their drafts count, and are removed.
    fn prune(&self) {
        let describe = |entry: fs::DirEntry| {
            let (name, facts) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?);
            let (stem, ending) = name.split_once('.')?;
            let is_number = |text: &str| text.parse::<u128>().is_ok();
            let is_draft =
                ending.split_once('-').is_some_and(|(a, b)| is_number(a) && is_number(b));
            let is_hash = stem.len() == 16 && stem.bytes().all(|digit| digit.is_ascii_hexdigit());
            let is_own = is_hash && (ending == "bin" || is_draft);
            is_own.then_some((facts.modified().ok()?, facts.len(), entry.path()))
        };
        let entries = self.folder.read_dir().into_iter().flatten().flatten();
        let mut files = Vec::from_iter(entries.filter_map(describe));
        sort_by(&mut files, Ord::cmp);
        let mut newer_bytes = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            newer_bytes += bytes;
            if newer_bytes > self.budget {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn path(&self, recipe: &str) -> PathBuf {
        self.folder.join(format!("{:016x}.bin", hash(recipe.as_bytes())))
    }
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_comes_back_only_for_its_own_recipe() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(folder.path().join("new"));
        cache.put("one", b"image");
        assert_eq!(cache.get("one").unwrap(), b"image");
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 1);
        for colliding in ["on", "two"] {
            fs::copy(cache.path("one"), cache.path(colliding)).unwrap();
            assert_eq!(cache.get(colliding), None);
        }
    }

    #[test]
    fn a_damaged_file_is_a_miss_and_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(folder.path().to_owned());
        cache.put("recipe", b"image");
        let good = fs::read(cache.path("recipe")).unwrap();
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &good[..at]] {
                fs::write(cache.path("recipe"), damaged).unwrap();
                assert_eq!(cache.get("recipe"), None);
            }
        }
        cache.put("recipe", b"image");
        assert_eq!(cache.get("recipe").unwrap(), b"image");
    }

    #[test]
    fn the_oldest_images_give_way_and_no_other_file_does() {
        let folder = tempfile::tempdir().unwrap();
        let process = || DiskCache { budget: 2500, ..DiskCache::new(folder.path().to_owned()) };
        let age = |path, seconds| {
            let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
            fs::File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
        };
        let foreign = folder.path().join("weights.bin");
        fs::write(&foreign, [0; 5000]).unwrap();
        age(foreign.clone(), 0);
        let recipes = ["one", "two", "three"];
        for (recipe, seconds) in recipes.into_iter().zip(1..) {
            process().put(recipe, &[7; 1000]);
            age(process().path(recipe), seconds);
        }
        assert_eq!(recipes.map(|recipe| process().get(recipe).is_some()), [false, true, true]);
        assert!(foreign.exists());
    }

    #[test]
    fn a_folder_that_cannot_be_made_keeps_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = DiskCache::new(file.path().join("kernels"));
        cache.put("recipe", b"image");
        assert_eq!(cache.get("recipe"), None);
    }
}
