//! Which key each request asks for.

use super::tuples::KEY_MIN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Distribution {
    Uniform,
    /// A key is asked for in inverse proportion to its rank.
    Zipf,
}

#[derive(Clone, Debug)]
pub enum Keys {
    Ascending { next: u32, step: u32 },
    Uniform { count: u64 },
    Zipf { count: u64, log2_ranks: f64 },
}

impl Keys {
    pub fn random(distribution: Distribution, count: u32) -> Self {
        let count = u64::from(count);
        match distribution {
            Distribution::Uniform => Self::Uniform { count },
            Distribution::Zipf => Self::Zipf { count, log2_ranks: ((count + 1) as f64).log2() },
        }
    }

    /// `draw` is uniformly random.
    #[inline(always)]
    pub fn next(&mut self, draw: u32) -> u32 {
        /// A prime above any count, so multiplying by it only moves the hot keys apart.
        const SCATTER: u64 = 2_654_435_761;
        KEY_MIN.wrapping_add(match self {
            Self::Ascending { next, step } => std::mem::replace(next, next.wrapping_add(*step)),
            Self::Uniform { count } => ((u64::from(draw) * *count) >> 32) as u32,
            Self::Zipf { count, log2_ranks } => {
                // The inverse of the continuous distribution, which needs no table.
                let rank = (f64::from(draw) / 2f64.powi(32) * *log2_ranks).exp2() as u64;
                (rank * SCATTER % *count) as u32
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of 100 keys was drawn, the most frequent first.
    fn frequencies(distribution: Distribution) -> Vec<u32> {
        let (mut keys, mut random) = (Keys::random(distribution, 100), fastrand::Rng::with_seed(1));
        let mut counts = vec![0; 100];
        (0..200_000).for_each(|_| counts[(keys.next(random.u32(..)) - KEY_MIN) as usize] += 1);
        counts.sort_by(|a, b| b.cmp(a));
        counts
    }

    #[test]
    fn uniform_keys_are_equally_likely() {
        assert!(
            frequencies(Distribution::Uniform).iter().all(|count| (1800..2200).contains(count))
        );
    }

    #[test]
    fn zipf_keys_thin_out_with_their_rank() {
        let counts = frequencies(Distribution::Zipf);
        let falloff = f64::from(counts[9]) / f64::from(counts[49]);
        assert!((4.3..5.5).contains(&falloff), "{falloff}");
        assert!(counts[99] > 300);
    }
}
