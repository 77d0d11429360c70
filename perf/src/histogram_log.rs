//! A report's latencies in HdrHistogram's interval log format, which its plotting tools read.

use std::io::{self, Write};
use std::time::SystemTime;

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::report::Report;

/// The tools expect values in nanoseconds, and each line's maximum in milliseconds.
const NS_PER_MS: f64 = 1e6;

impl Report {
    /// Writes an interval for each run, tagged with its section's number, workload and subject.
    pub fn write_histogram_log(&self, mut out: impl Write) -> io::Result<()> {
        let (mut builder, mut runs) = (IntervalLogWriterBuilder::new(), Vec::new());
        for (number, section) in (1..).zip(&self.sections) {
            for (subject, trace) in section.traces.iter() {
                let tag = format!("{number}-{}-{subject}", section.workload)
                    .replace(|letter: char| letter == ',' || letter.is_whitespace(), "_");
                builder.add_comment(&format!("{tag}: {}", section.title()));
                runs.extend(
                    trace.runs.iter().map(|run| (run.ended - run.elapsed, tag.clone(), run)),
                );
            }
        }
        runs.sort_by_key(|(began, ..)| *began);
        let start = runs.first().map_or_else(SystemTime::now, |(began, ..)| *began);
        let mut serializer = V2DeflateSerializer::new();
        builder.with_start_time(start).with_base_time(start).with_max_value_divisor(NS_PER_MS);
        let mut log = builder.begin_log_with(&mut out, &mut serializer)?;
        for (began, tag, run) in runs {
            let offset = began.duration_since(start).unwrap_or_default();
            log.write_histogram(&run.latencies.0, offset, run.elapsed, Tag::new(&tag))
                .map_err(io::Error::other)?;
        }
        Ok(())
    }
}
