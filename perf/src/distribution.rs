//! A histogram that a core keeps for as long as it runs.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Larger values fall into the last bucket. In nanoseconds this is 68 s.
const VALUE_MAX: u64 = 1 << 36;

/// Nanoseconds or bytes, kept to 1%. It takes no memory until it has a value.
#[derive(Clone, Debug, Default)]
pub struct Distribution {
    histogram: Option<Box<Histogram<u64>>>,
    sum: u128,
}

impl Distribution {
    #[inline]
    fn histogram(&mut self) -> &mut Histogram<u64> {
        let new = || Histogram::new_with_max(VALUE_MAX, 2).expect("the bounds are valid").into();
        self.histogram.get_or_insert_with(new)
    }

    /// Records `value` `count` times.
    #[inline]
    pub fn record(&mut self, value: u64, count: u64) {
        self.histogram().saturating_record_n(value, count);
        self.sum += u128::from(value) * u128::from(count);
    }

    #[inline]
    pub fn record_time(&mut self, time: Duration) {
        self.record(time.as_nanos() as u64, 1);
    }

    pub fn merge(&mut self, other: &Self) {
        if let Some(histogram) = &other.histogram {
            self.histogram().add(&**histogram).expect("all have the same bounds");
            self.sum += other.sum;
        }
    }

    /// What was recorded after `earlier` was copied; everything, if it is no earlier state of this.
    pub fn since(&self, earlier: &Self) -> Self {
        if self.count() == earlier.count() {
            return Self::default();
        }
        let (mut rest, sum) = (self.clone(), self.sum.checked_sub(earlier.sum));
        match earlier.histogram.as_ref().zip(sum) {
            Some((earlier, sum)) if rest.histogram().subtract(&**earlier).is_ok() => {
                Self { sum, ..rest }
            }
            _ => self.clone(),
        }
    }

    pub fn count(&self) -> u64 {
        self.histogram.as_ref().map_or(0, |histogram| histogram.len())
    }

    pub fn sum(&self) -> f64 {
        self.sum as f64
    }

    /// How many values were at most `limit`.
    pub fn count_up_to(&self, limit: u64) -> u64 {
        self.histogram.as_ref().map_or(0, |histogram| histogram.count_between(0, limit))
    }

    /// The value that this share of them, from 0 to 1, did not exceed.
    pub fn quantile(&self, share: f64) -> Option<u64> {
        let filled = self.histogram.as_ref().filter(|histogram| !histogram.is_empty());
        filled.map(|histogram| histogram.value_at_quantile(share))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_holds_just_the_later_values() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut draw = |count| Vec::from_iter((0..count).map(|_| random.u64(..) >> 30));
        let (mut all, mut later) = (Distribution::default(), draw(1001));
        draw(500).into_iter().for_each(|value| all.record(value, 2));
        let earlier = all.clone();
        later.iter().for_each(|&value| all.record(value, 1));
        later.sort_unstable();

        let since = all.since(&earlier);
        assert_eq!((since.count(), since.sum()), (1001, later.iter().sum::<u64>() as f64));
        let error = since.quantile(0.5).unwrap() as f64 / later[500] as f64 - 1.0;
        assert!(error.abs() < 0.01, "{error}");
        assert_eq!(all.since(&all).quantile(0.5), None);
        assert_eq!(earlier.since(&all).count(), earlier.count());
    }
}
