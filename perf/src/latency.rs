//! The distribution of waiting times.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Longer waits are recorded as this long: an hour.
const WAIT_MAX_NS: u64 = 3_600_000_000_000;

/// Waits, kept to three significant digits.
#[derive(Clone, Debug)]
pub struct Latencies(pub(crate) Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(WAIT_MAX_NS, 3).expect("the bounds are valid"))
    }
}

impl Latencies {
    /// Records `count` requests that each waited `wait_ns`.
    #[inline]
    pub fn record(&mut self, wait_ns: u64, count: u64) {
        if count > 0 {
            self.0.saturating_record_n(wait_ns, count);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all histograms have the same bounds");
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// The wait that this share of the requests, from 0 to 1, did not exceed.
    pub fn quantile(&self, share: f64) -> Duration {
        Duration::from_nanos(self.0.value_at_quantile(share))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bulk_counts_weigh_as_much_as_single_ones() {
        let (mut quick, mut slow) = (Latencies::default(), Latencies::default());
        quick.record(100, 98);
        quick.record(5_000_000, 0);
        slow.record(900, 2);
        quick.merge(&slow);
        assert_eq!(quick.count(), 100);
        assert_eq!([0.5, 0.99, 1.0].map(|share| quick.quantile(share).as_nanos()), [100, 900, 900]);
    }
}
