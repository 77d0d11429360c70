//! Latency at half the peak rate while the server does something big.
//!
//! Heavy writes can stall a whole virtual machine, so each run is compared with a control that
//! has the same requests, length and disk traffic, but leaves the server alone.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use roundhouse_io::client::Client;
use roundhouse_perf::report::{Metric, Section, Unit};

use super::metrics::{self, RATE};
use super::{Plan, Workload, throughput};
use crate::disk::SyncedFile;
use crate::generator::{Load, Operation, Pace, Until};
use crate::machine;
use crate::options::Shape;
use crate::server::{self, Measurement, Server};
use crate::session::Session;
use crate::table::Table;

const LENGTH: Metric = Metric::context("length", Unit::Seconds);
pub const LONGEST_SLICE: Metric = Metric::context("longest_slice", Unit::Seconds);
const MEMORY_ADDED: Metric = Metric::context("memory_added", Unit::Share);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Event {
    Snapshot,
    IndexBuild,
    Growth,
}

const EVENTS: [(Event, &str); 3] =
    [(Event::Snapshot, "snapshot"), (Event::IndexBuild, "index build"), (Event::Growth, "growth")];

pub fn run(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::Steady;
    let server = &session.subject(plan.placement)?;
    let table = &Table::filled(server, plan.table(workload))?;
    for &shape in workload.shapes(plan.options) {
        for (event, name) in EVENTS {
            let requests = if event == Event::Growth { Workload::Insert } else { workload };
            let peak = throughput::measure(plan, requests, server, table, shape, 0)?;
            let rate = (peak.outcome.rate() / 2.0).ceil();
            let section = plan.traffic_section(workload, shape);
            let section = section.with("through", name).with("fixed_rate", rate);
            let run = |session: &Session<'_>, section: &mut Section, run| {
                let load = plan.load(requests, table, shape, run + 1);
                let load = Load { pace: Pace::Rate(rate), until: Until::Stopped, ..load };
                Trial::new(server, shape, section)?.run(event, load, session)
            };
            session.measure(workload.runs(plan.options), section, run, note_longest_slice)?;
        }
    }
    Ok(())
}

/// One run through an event, and its control.
pub struct Trial<'a> {
    server: &'a Server,
    sockets: Vec<OwnedFd>,
    admin: Client,
    section: &'a mut Section,
}

impl<'a> Trial<'a> {
    pub fn new(server: &'a Server, shape: Shape, section: &'a mut Section) -> Result<Self> {
        let (sockets, admin) = (server.sockets(shape.connections)?, server.endpoint.connect()?);
        Ok(Self { server, sockets, admin, section })
    }

    fn run(mut self, event: Event, load: Load<'_>, session: &Session<'_>) -> Result<()> {
        let (server, table) = (self.server, load.table);
        let mut bytes_written = 0;
        let mut control = load;
        let through = match event {
            Event::Snapshot => {
                let process = server.process();
                process.forget_peak()?;
                let resident = process.resident_bytes()?;
                let through = self.through(&load, |admin| {
                    server.snapshot(admin).map(|(_, bytes)| bytes_written = bytes)
                })?;
                let added = process.peak_resident_bytes()? / resident - 1.0;
                self.section.record(&server.name, MEMORY_ADDED, added.max(0.0));
                through
            }
            Event::IndexBuild => {
                let through = self.through(&load, |admin| table.build_secondary_index(admin))?;
                table.drop_index(&mut self.admin, 1)?;
                through
            }
            Event::Growth => {
                let mut growing = Table::empty(server, table.spec)?;
                let until = Until::Sent(table.spec.keys);
                let through = self.through(&Load { table: &growing, until, ..load }, |_| Ok(()))?;
                growing.remove(&server.endpoint)?;
                // Replacing the same keys logs as much as inserting them did.
                control = Load { write: Operation::Replace, until, ..load };
                through
            }
        };
        // Freeing what was dropped is background work too, and has no place in the control.
        server.wait_until_quiet()?;
        self.control(&control, bytes_written, through.outcome.elapsed, session)
    }

    /// Runs `load` while another file takes `bytes` over `time`.
    pub fn control(
        mut self,
        load: &Load<'_>,
        bytes: u64,
        time: Duration,
        session: &Session<'_>,
    ) -> Result<()> {
        let file = SyncedFile::create_in(session.scratch.path())?;
        let same_disk_traffic = || file.write_paced(bytes, time);
        let control = self.server.measure_beside(load, &self.sockets, same_disk_traffic)?;
        self.record("control", &control);
        Ok(())
    }

    pub fn through(
        &mut self,
        load: &Load<'_>,
        event: impl FnOnce(&mut Client) -> Result<()>,
    ) -> Result<Measurement> {
        let server = self.server;
        server::longest_slice(&mut self.admin)?;
        let measure = || server.measure_beside(load, &self.sockets, || event(&mut self.admin));
        let measurement = machine::with_warm_memory(server.process().cpus(), measure)?;
        self.record(&server.name, &measurement);
        let slice = server::longest_slice(&mut self.admin)?;
        self.section.record(&server.name, LONGEST_SLICE, slice.as_secs_f64());
        Ok(measurement)
    }

    fn record(&mut self, subject: &str, measurement: &Measurement) {
        self.section.record(subject, RATE, measurement.outcome.rate());
        metrics::record_waits(self.section, subject, measurement);
        self.section.record(subject, LENGTH, measurement.outcome.elapsed.as_secs_f64());
    }
}

/// The table shows medians, but a bound on slices is a bound on the worst.
pub fn note_longest_slice(section: &mut Section) {
    let series = section.subjects.iter().filter_map(|(_, metrics)| metrics.get(LONGEST_SLICE.name));
    if let Some(longest) = series.flat_map(|series| &series.samples).copied().reduce(f64::max) {
        let longest = Unit::Seconds.show(longest);
        section.notes.push(format!("The longest slice in any run took {longest} of CPU time."));
    }
}
