//! Input generation for the tests with `fuzz` in their names, which are located next to their
//! parsers.
//!
//! `HOOKRELAY_FUZZ_MULTIPLIER` multiplies every test's round count, and `HOOKRELAY_FUZZ_SEED` seeds the
//! inputs. `scripts/fuzz` sets both.

mod mutate;

use fastrand::Rng;
use proptest::test_runner::{Config, RngSeed};

/// How many accepted inputs are retained for further mutation.
const MAX_CORPUS_SIZE: usize = 500;

/// Returns the value of the environment variable `name`, or 1 if it is unset.
fn read_env_number(name: &str) -> u32 {
    let parse_number =
        |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a number"));
    std::env::var(name).map_or(1, parse_number)
}

fn get_seed() -> u64 {
    read_env_number("HOOKRELAY_FUZZ_SEED").into()
}

/// Returns `default_round_count` times `HOOKRELAY_FUZZ_MULTIPLIER`, and prints it for `scripts/fuzz` to
/// sum.
fn compute_round_count(default_round_count: u32) -> u32 {
    let round_count =
        default_round_count.saturating_mul(read_env_number("HOOKRELAY_FUZZ_MULTIPLIER"));
    println!("inputs: {round_count} {}", std::thread::current().name().unwrap_or_default());
    round_count
}

/// Returns the configuration for a property test, which generates its inputs from a grammar.
pub fn build_proptest_config(default_round_count: u32) -> Config {
    let (cases, rng_seed) = (compute_round_count(default_round_count), RngSeed::Fixed(get_seed()));
    Config { cases, rng_seed, failure_persistence: None, ..Config::default() }
}

/// Calls `target` with mutated copies of `samples`. `target` returns whether its parser accepted
/// the input.
pub fn fuzz_bytes(
    default_round_count: u32,
    samples: &[impl AsRef<[u8]>],
    mut target: impl FnMut(&[u8]) -> bool,
) {
    let mut generator = InputGenerator::new(default_round_count, samples);
    while let Some(input) = generator.next_input() {
        if target(&input) {
            generator.record_accepted();
        }
    }
}

pub fn fuzz_text(
    default_round_count: u32,
    samples: &[impl AsRef<[u8]>],
    mut target: impl FnMut(&str) -> bool,
) {
    fuzz_bytes(default_round_count, samples, |input| target(&String::from_utf8_lossy(input)));
}

/// The generator behind [`fuzz_bytes`], for use with an async target.
pub struct InputGenerator {
    rng: Rng,
    samples: Vec<Vec<u8>>,
    corpus: Vec<Vec<u8>>,
    current_input: Vec<u8>,
    round_count: u32,
    completed_round_count: u32,
    accepted_count: u32,
}

impl InputGenerator {
    pub fn new(default_round_count: u32, samples: &[impl AsRef<[u8]>]) -> Self {
        let samples = samples.iter().map(|sample| sample.as_ref().to_vec()).collect();
        let (rng, round_count) =
            (Rng::with_seed(get_seed()), compute_round_count(default_round_count));
        Self {
            rng,
            samples,
            corpus: Vec::new(),
            current_input: Vec::new(),
            round_count,
            completed_round_count: 0,
            accepted_count: 0,
        }
    }

    pub fn next_input(&mut self) -> Option<Vec<u8>> {
        if self.completed_round_count == self.round_count {
            assert!(
                self.accepted_count >= self.round_count / 50,
                "the parser accepted fewer than 2% of the inputs"
            );
            return None;
        }
        self.completed_round_count += 1;
        let should_use_sample = self.corpus.is_empty() || self.rng.bool();
        self.current_input.clone_from(self.rng.choice(if should_use_sample {
            &self.samples
        } else {
            &self.corpus
        })?);
        for _ in 0..self.rng.choice([1, 1, 1, 2, 2, 3, 8])? {
            let splice_source = self.rng.choice(&self.samples)?;
            mutate::mutate_input(&mut self.current_input, splice_source, &mut self.rng);
        }
        Some(self.current_input.clone())
    }

    pub fn record_accepted(&mut self) {
        self.accepted_count += 1;
        self.corpus.push(self.current_input.clone());
        if self.corpus.len() > MAX_CORPUS_SIZE {
            self.corpus.swap_remove(self.rng.usize(..MAX_CORPUS_SIZE));
        }
    }
}

impl Drop for InputGenerator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (seed, round, input) =
                (get_seed(), self.completed_round_count, self.current_input.escape_ascii());
            eprintln!("With HOOKRELAY_FUZZ_SEED={seed}, input {round} was b\"{input}\"");
        }
    }
}
