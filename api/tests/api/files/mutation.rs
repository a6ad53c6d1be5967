//! A mutation fuzzer, for the readers of files here and in the example `train`.
//!
//! It tries a fixed number of seeds, or as many as fit in `CANTUS_FUZZ_SECONDS`, starting from
//! `CANTUS_SEED`. A failure is shrunk to the mutations that it needs.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// A sound file, as the pieces that hold its meaning. A mutation of a piece comes before `assemble`
/// works out lengths and checksums, and so gets past the checks of those.
pub struct Sample {
    pub pieces: Vec<Vec<u8>>,
    pub assemble: fn(&[Vec<u8>]) -> Vec<u8>,
}

pub struct Mutant {
    pub bytes: Vec<u8>,
    /// The position of its sample.
    pub sample: usize,
    /// Whether its checksums are those of the sample.
    pub has_sound_pieces: bool,
}

const WORDS: &str = "null true [] {} [[ () \\u0000 \\ud800 é -1 -0 1e3 0.5 NaN 3L True False .. / ../ \
    BOOL U8 I16 F16 BF16 I32 F32 U64 I64 F64 C64 F8_E4M3 b1 u1 i2 f2 f4 f8 c8 c16 O V2 < > | = \
    __metadata__ dtype shape data_offsets descr fortran_order weight_map model part .npy";

/// SplitMix64.
struct Rng(u64);

impl Rng {
    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    fn below(&mut self, count: usize) -> usize {
        (self.bits() % count.max(1) as u64) as usize
    }

    /// Small, beside a power of two, or of any magnitude.
    fn number(&mut self) -> u128 {
        match self.below(3) {
            0 => self.below(10) as u128,
            1 => (1 << self.below(66)) + self.below(3) as u128 - 1,
            _ => (self.bits() >> self.below(64)).into(),
        }
    }

    /// One of the longest runs of bytes that `belongs` accepts, or else an empty range.
    fn token(&mut self, bytes: &[u8], belongs: fn(&u8) -> bool) -> Range<usize> {
        let starts = |&at: &usize| belongs(&bytes[at]) && (at == 0 || !belongs(&bytes[at - 1]));
        let all = Vec::from_iter((0..bytes.len()).filter(starts));
        let Some(&start) = all.get(self.below(all.len())) else { return 0..0 };
        start..start + bytes[start..].iter().take_while(|byte| belongs(byte)).count()
    }

    fn mutate(&mut self, bytes: &mut Vec<u8>) {
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let at = self.below(bytes.len());
        let next = |len: usize| at..bytes.len().min(at + len);
        let (range, new) = match self.below(12) {
            0 => (next(1), bytes[next(1)].iter().map(|byte| byte ^ 1 << self.below(8)).collect()),
            1 | 2 => {
                let mut field = self.number().to_le_bytes()[..1 << self.below(4)].to_vec();
                if self.below(3) == 0 {
                    field.reverse();
                }
                (next(field.len()), field)
            }
            3 | 4 => (self.token(bytes, u8::is_ascii_digit), self.number().to_string().into()),
            5 => {
                let (end, times) = (self.token(bytes, u8::is_ascii_digit).end, 1 << self.below(8));
                let size = if self.below(2) == 0 { 1 } else { self.number() };
                (end..end, format!(",{size}").repeat(times).into())
            }
            6 | 7 => {
                let words = Vec::from_iter(WORDS.split(' '));
                (self.token(bytes, is_word), words[self.below(words.len())].into())
            }
            8 => (self.token(bytes, is_word), bytes[self.token(bytes, is_word)].to_vec()),
            9 => (at..at, bytes[next(1 << self.below(8))].to_vec()),
            10 => (next(1 << self.below(6)), Vec::new()),
            _ => (at..bytes.len(), Vec::new()),
        };
        bytes.splice(range, new);
    }
}

/// Each of `mutations` seeds one change, to a piece or to the whole file.
fn mutant(samples: &[Sample], sample: usize, mutations: &[u64]) -> Mutant {
    let Sample { pieces: sound, assemble } = &samples[sample];
    let (mut pieces, mut later) = (sound.clone(), Vec::new());
    for mut rng in mutations.iter().map(|&seed| Rng(seed)) {
        match rng.below(3) {
            0 => later.push(rng),
            _ => {
                let piece = rng.below(pieces.len());
                rng.mutate(&mut pieces[piece]);
            }
        }
    }
    let mut bytes = assemble(&pieces);
    later.iter_mut().for_each(|rng| rng.mutate(&mut bytes));
    Mutant { bytes, sample, has_sound_pieces: pieces == *sound }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

/// Gives mutants to `read`, which says whether the file was accepted, and panics at any fault.
pub fn fuzz(samples: &[Sample], seeds: u64, read: impl Fn(&Mutant) -> bool) {
    let outcome = |sample, mutations: &[u64]| {
        let mutant = mutant(samples, sample, mutations);
        catch_unwind(AssertUnwindSafe(|| read(&mutant))).ok()
    };
    (0..samples.len()).for_each(|sample| assert_eq!(outcome(sample, &[]), Some(true), "{sample}"));
    let end = setting("CANTUS_FUZZ_SECONDS").map(|long| Instant::now() + Duration::from_secs(long));
    let (first, mut tried, mut accepted) = (setting("CANTUS_SEED").unwrap_or(0), 0, 0);
    while end.map_or(tried < seeds, |end| Instant::now() < end) {
        let mut rng = Rng(first + tried);
        let (sample, count) = (rng.below(samples.len()), [1, 1, 2, 4][rng.below(4)]);
        let mut mutations = Vec::from_iter((0..count).map(|_| rng.bits()));
        let Some(is_accepted) = outcome(sample, &mutations) else {
            for at in (0..count).rev() {
                let fewer = [&mutations[..at], &mutations[at + 1..]].concat();
                if outcome(sample, &fewer).is_none() {
                    mutations = fewer;
                }
            }
            let (seed, file) = (first + tried, mutant(samples, sample, &mutations).bytes);
            panic!("CANTUS_SEED={seed} fails, and shrinks to b\"{}\"", file.escape_ascii());
        };
        (tried, accepted) = (tried + 1, accepted + u64::from(is_accepted));
    }
    println!("{tried} mutants, of which {accepted} were accepted");
    assert!(0 < accepted && accepted < tried, "the mutants do not reach both outcomes");
}
