//! Throughput over the course of one run.

const SLOTS_MAX: usize = 128;
const FIRST_STEP_LOG2_NS: u32 = 23;

/// Counts in equal steps of time. The step starts at 8 ms, and doubles as the run goes on.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    doublings: u32,
    counts: Vec<u64>,
}

impl Timeline {
    /// Adds `count` at this time since the start of the run.
    #[inline]
    pub fn record(&mut self, at_ns: u64, count: u64) {
        while self.slot(at_ns) >= SLOTS_MAX {
            self.double_step();
        }
        let slot = self.slot(at_ns);
        if slot >= self.counts.len() {
            self.counts.resize(slot + 1, 0);
        }
        self.counts[slot] += count;
    }

    #[inline]
    fn slot(&self, at_ns: u64) -> usize {
        (at_ns >> (FIRST_STEP_LOG2_NS + self.doublings)) as usize
    }

    fn step_ns(&self) -> u64 {
        1 << (FIRST_STEP_LOG2_NS + self.doublings)
    }

    fn double_step(&mut self) {
        self.counts = self.counts.chunks(2).map(|pair| pair.iter().sum()).collect();
        self.doublings += 1;
    }

    pub fn merge(&mut self, other: &Self) {
        while self.doublings < other.doublings {
            self.double_step();
        }
        for (slot, &count) in (0..).zip(&other.counts) {
            self.record(slot * other.step_ns(), count);
        }
    }

    /// The middle of each step in seconds, and its rate. The last step was cut short, and is left out.
    pub fn rates(&self) -> Vec<[f64; 2]> {
        let step = self.step_ns() as f64 / 1e9;
        let whole = self.counts.iter().take(self.counts.len().saturating_sub(1)).enumerate();
        whole.map(|(slot, &count)| [(slot as f64 + 0.5) * step, count as f64 / step]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_of_any_length_add_up_in_bounded_room() {
        let steady = |seconds: u64| {
            let mut timeline = Timeline::default();
            (0..seconds * 10_000).for_each(|tick| timeline.record(tick * 100_000, 1));
            timeline
        };
        let mut both = steady(1);
        both.merge(&steady(20));
        let rates = both.rates();
        assert!((SLOTS_MAX / 2..SLOTS_MAX).contains(&rates.len()));
        assert!((rates[0][1] - 20_000.0).abs() < 20.0, "{rates:?}");
        assert!((rates[rates.len() - 1][1] - 10_000.0).abs() < 10.0, "{rates:?}");
    }
}
