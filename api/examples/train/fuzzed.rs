//! No idx file makes the reader panic, and one that is accepted gives the bytes that it holds.

#[path = "../../tests/api/files/mutation.rs"]
mod mutation;

use std::fs;

use crate::idx::{Dataset, Examples};
use crate::networks::{CLASSES, PIXELS};
use crate::tests::{IMAGES, LABELS, classes, folder, gzip, idx, pixels};
use mutation::{Sample, fuzz};

#[test]
fn idx_files() {
    let (folder, mut samples, mut names) = (folder(2), Vec::new(), Vec::new());
    for (name, shape, data) in [(IMAGES, &[2, 28, 28][..], pixels(2)), (LABELS, &[2], classes(2))] {
        let pieces = vec![idx(shape, &[]), data];
        samples.push(Sample { pieces: pieces.clone(), assemble: |pieces| pieces.concat() });
        samples.push(Sample { pieces, assemble: |pieces| gzip(&pieces.concat()) });
        names.extend([name; 2]);
    }
    fuzz(&samples, 2000, |mutant| {
        let (name, is_gzipped) = (names[mutant.sample], mutant.sample % 2 == 1);
        let path = folder.path().join(name);
        fs::write(&path, &mutant.bytes).unwrap();
        let outcome = Dataset::open(folder.path());
        fs::write(&path, samples[mutant.sample].pieces.concat()).unwrap();
        let Examples { images, labels } = match outcome {
            Ok(dataset) => dataset.train,
            Err(error) => {
                assert!(error.contains(name) && error.lines().count() == 1, "{error}");
                return false;
            }
        };
        assert_eq!((images.len(), labels.len()), (2 * PIXELS, 2));
        assert!(labels.iter().all(|&label| usize::from(label) < CLASSES));
        let found = if name == IMAGES { images } else { labels };
        match is_gzipped {
            true => assert!(!mutant.has_sound_pieces || found == samples[mutant.sample].pieces[1]),
            false => assert!(mutant.bytes.ends_with(&found)),
        }
        true
    });
}
