//! A block has one owner at a time, and the figures add up, whichever threads use the pool.

use std::sync::{Arc, Mutex};

use loom::thread;

use crate::explore;
use crate::sched::{ALIGNMENT, Memory, Pool};
use crate::toy::Buffer;

const BLOCK: usize = 64;

/// An address is an index. Releasing a block writes to it, as an allocator would.
struct Blocks {
    contents: [Buffer; 3],
    unused: Mutex<Vec<usize>>,
}

impl Memory for Arc<Blocks> {
    fn allocate(&self, _: usize, _: usize) -> Option<usize> {
        self.unused.lock().unwrap().pop()
    }

    fn release(&self, address: usize, _: usize, _: usize) {
        self.contents[address].write(0);
        let mut unused = self.unused.lock().unwrap();
        assert!(!unused.contains(&address), "released twice");
        unused.push(address);
    }

    fn capacity(&self) -> usize {
        self.contents.len() * BLOCK
    }
}

fn new_pool() -> (Arc<Pool>, Arc<Blocks>) {
    let contents = [0; 3].map(Buffer::new);
    let blocks = Arc::new(Blocks { contents, unused: Mutex::new(vec![0, 1, 2]) });
    (Arc::new(Pool::new(Box::new(blocks.clone()))), blocks)
}

#[test]
fn free_racing_allocate_gives_each_block_one_owner() {
    explore(5, || {
        let (pool, blocks) = new_pool();
        let first = pool.allocate(BLOCK, ALIGNMENT).unwrap();
        let (other_pool, other_blocks) = (pool.clone(), blocks.clone());
        let freer = thread::spawn(move || {
            other_blocks.contents[first].write(1);
            other_pool.free(first, BLOCK, ALIGNMENT);
        });
        let taken = [2, 3].map(|value| {
            let address = pool.allocate(BLOCK, ALIGNMENT).unwrap();
            blocks.contents[address].write(value);
            address
        });
        freer.join().unwrap();
        assert_eq!(taken.map(|address| blocks.contents[address].read()), [2, 3]);
        assert_eq!(pool.stats().in_use, 2 * BLOCK);
    });
}

#[test]
fn racing_allocations_respect_the_limit() {
    explore(5, || {
        let (pool, _) = new_pool();
        pool.set_limit(BLOCK);
        let other = pool.clone();
        let rival = thread::spawn(move || other.allocate(BLOCK, ALIGNMENT));
        let (mine, theirs) = (pool.allocate(BLOCK, ALIGNMENT), rival.join().unwrap());
        assert_ne!(mine.is_some(), theirs.is_some());
        assert_eq!(pool.stats().reserved, BLOCK);
    });
}

#[test]
fn releasing_the_cache_spares_a_block_that_is_being_reused() {
    explore(5, || {
        let (pool, blocks) = new_pool();
        pool.free(pool.allocate(BLOCK, ALIGNMENT).unwrap(), BLOCK, ALIGNMENT);
        let other = pool.clone();
        let releaser = thread::spawn(move || other.release_cache());
        let address = pool.allocate(BLOCK, ALIGNMENT).unwrap();
        blocks.contents[address].write(1);
        releaser.join().unwrap();
        assert_eq!(blocks.contents[address].read(), 1);
        assert_eq!(pool.stats().reserved, BLOCK);
    });
}
