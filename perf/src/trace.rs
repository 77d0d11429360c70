//! What a report keeps of one subject's runs beside its figures, for charts and histogram logs.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::ser::SerializeStruct;

use crate::latency::Latencies;
use crate::timeline::Timeline;

/// How many points a curve has between, say, p99 and p99.9.
const POINTS_PER_NINE: u32 = 10;

#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub ended: SystemTime,
    pub elapsed: Duration,
    pub latencies: Latencies,
    rates: Vec<[f64; 2]>,
}

/// One run at a fixed rate. Rates are per second, and times in seconds.
#[derive(Clone, Copy, Debug, Serialize)]
struct LoadPoint {
    offered: f64,
    achieved: f64,
    p50: f64,
    p99: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub(crate) runs: Vec<Run>,
    under_load: Vec<LoadPoint>,
}

impl Trace {
    /// Adds a run that has just ended.
    pub fn add_run(&mut self, elapsed: Duration, latencies: &Latencies, timeline: &Timeline) {
        let (latencies, rates) = (latencies.clone(), timeline.rates());
        self.runs.push(Run { ended: SystemTime::now(), elapsed, latencies, rates });
    }

    /// Adds a point to the curve of latency against offered load.
    pub fn add_load_point(&mut self, offered: f64, achieved: f64, latencies: &Latencies) {
        let [p50, p99] = [0.5, 0.99].map(|share| latencies.quantile(share).as_secs_f64());
        self.under_load.push(LoadPoint { offered, achieved, p50, p99 });
    }

    /// Shares and their latencies over all runs, as far as there were requests to tell.
    fn percentiles(&self) -> Vec<[f64; 2]> {
        let mut all = Latencies::default();
        self.runs.iter().for_each(|run| all.merge(&run.latencies));
        (1..)
            .map(|point| 10f64.powf(f64::from(point) / f64::from(POINTS_PER_NINE)))
            .take_while(|one_in| *one_in <= all.count() as f64)
            .map(|one_in| 1.0 - one_in.recip())
            .map(|share| [share, all.quantile(share).as_secs_f64()])
            .collect()
    }
}

impl Serialize for Trace {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Trace", 3)?;
        fields.serialize_field("rates", &Vec::from_iter(self.runs.iter().map(|run| &run.rates)))?;
        fields.serialize_field("percentiles", &self.percentiles())?;
        fields.serialize_field("under_load", &self.under_load)?;
        fields.end()
    }
}
