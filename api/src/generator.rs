//! The source of random bits.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::{self, ThreadId};

use cantus_runtime::{ensure, error};
use parking_lot::Mutex;

use crate::io::{Restore, State, Stateful, values};
use crate::{Device, Result, Tensor};

static GLOBAL: LazyLock<Generator> = LazyLock::new(|| Generator::new(0));

/// The draws outside any checkpoint and any replica, from generators that threads share.
static LOOSE_DRAWS: AtomicU64 = AtomicU64::new(0);

/// A count that changes if a shared generator makes a draw that no checkpoint could repeat.
pub(crate) fn loose_draws() -> u64 {
    LOOSE_DRAWS.load(Ordering::Relaxed)
}

/// A seed and a count of the draws made from it. Clones share the count.
///
/// A random op reserves its bits when it is called, and they depend only on the seed and that count
/// (Philox), so neither timing nor the device changes them.
///
/// ```
/// # use cantus::prelude::*;
/// let cpu = Device::cpu(0);
/// let draw = || Tensor::rand(4, (&cpu, &Generator::new(7))).to_vec::<f32>();
/// assert_eq!(draw()?, draw()?);
/// # Ok::<(), cantus::Error>(())
/// ```
///
/// # In a model
///
/// A model's file holds only its parameters and buffers. So mark a generator `skip`, and make a clone of
/// it a part of the checkpoint. Loading that part moves the model's generator too.
///
/// ```
/// # use cantus::{io::Checkpoint, prelude::*};
/// #[derive(Module)]
/// struct Noisy {
///     layer: nn::Linear,
///     #[module(skip)]
///     noise: Generator,
/// }
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
/// let net = Noisy { layer: nn::Linear::new(2, 2, &Device::cpu(0))?, noise: Generator::new(7) };
/// let mut noise = net.noise.clone();
/// Checkpoint::new().model("net", &net).part("noise", &mut noise).save(&path)?;
/// Tensor::from(1.0).dropout_with(0.5, &net.noise).wait()?;
/// assert_eq!(net.noise.position(), [7, 1]);
/// Checkpoint::new().model("net", &net).part("noise", &mut noise).load(&path)?;
/// assert_eq!(net.noise.position(), [7, 0]);
/// # Ok::<(), cantus::Error>(())
/// ```
///
/// Without the mark, it does not build:
///
/// ```compile_fail,E0277
/// # use cantus::prelude::*;
/// #[derive(Module)]
/// struct Noisy {
///     noise: Generator,
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Generator(Arc<Mutex<[u64; 2]>>, ThreadId);

impl Generator {
    /// A generator that has made no draw.
    pub fn new(seed: u64) -> Self {
        let generator = Self(Arc::new(Mutex::new([seed, 0])), thread::current().id());
        crate::parallel::draws::note_new(&generator);
        generator
    }

    /// The generator of ops that are given none. It starts with seed 0.
    pub fn global() -> Self {
        GLOBAL.clone()
    }

    /// The seed and the number of draws.
    pub fn position(&self) -> [u64; 2] {
        *self.0.lock()
    }

    /// Goes on from an earlier [`position`](Self::position).
    pub fn set_position(&self, position: [u64; 2]) {
        // A recomputed checkpoint gets its draws from the first run, and must not rewind later ones.
        if !cantus_autograd::is_replaying() {
            *self.0.lock() = position;
        }
    }

    /// Whether it is `other` or a clone of it.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The key and stream of one draw.
    pub(crate) fn reserve(&self) -> Result<[u64; 2]> {
        ensure!(
            !cantus_autograd::is_forked_checkpoint(),
            Autograd,
            "`checkpoint` cannot repeat a random draw in a carried scope; draw outside the scope's `run`"
        );
        cantus_autograd::remember(|| {
            if let Some(reserved) = crate::parallel::draws::reserve(self) {
                return reserved;
            }
            // A generator that a thread has made for itself, as a loader's workers do, is not shared.
            let is_shared = self.is(&GLOBAL) || self.1 != thread::current().id();
            if is_shared && !cantus_autograd::is_in_checkpoint() {
                LOOSE_DRAWS.fetch_add(1, Ordering::Relaxed);
            }
            let mut state = self.0.lock();
            let reserved = *state;
            state[1] = state[1].wrapping_add(1);
            reserved
        })
    }
}

/// Restoring it also moves its clones, and so `Generator::global()` restores the global one.
impl Stateful for Generator {
    fn state(&self) -> Result<State> {
        values::single(Tensor::new(self.position(), &Device::cpu(0)))
    }

    fn prepare(&mut self, saved: &State) -> Result<Restore<'_>> {
        let position = <[u64; 2]>::try_from(values::elements(saved, 1)?)
            .map_err(|_| error!(Shape, "a generator is saved as a seed and a count of draws"))?;
        Ok(Box::new(move || self.set_position(position)))
    }
}

/// Restarts the global [`Generator`] from `seed`.
pub fn manual_seed(seed: u64) {
    GLOBAL.set_position([seed, 0]);
}

/// Output `count` of the SplitMix64 generator with the seed `key`. Close keys land far apart.
///
/// Saved runs depend on its values.
pub(crate) fn split_mix(key: u64, count: u64) -> u64 {
    let z = key.wrapping_add(count.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
