//! The FIFO and notification programs of the documentation, under pushes to random users.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;

use super::{Plan, Workload, throughput};
use crate::generator::{Call, ITEM_VERSIONS, ITEMS_KEPT, KEY_MIN, Load};
use crate::interrupt;
use crate::machine::Placement;
use crate::options::{Shape, name_of};
use crate::server::{Measurement, Server};
use crate::session::Session;
use crate::table::Table;

/// Users whose lists are filled in one transaction.
const FILL_BATCH: u32 = 1000;
const RETURN_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Example {
    source: &'static str,
    call: Call,
    /// The space of lists, then that of unread counts if there is one.
    spaces: &'static [&'static str],
}

const FIFO: Example =
    Example { source: include_str!("fifo.lua"), call: Call::FifoPush, spaces: &["fifo"] };
const NOTIFICATIONS: Example = Example {
    source: include_str!("notifications.lua"),
    call: Call::NotifyPush,
    spaces: &["feeds", "unread"],
};

pub fn beside_peer(session: &mut Session<'_>, plan: Plan<'_>, workload: Workload) -> Result<()> {
    let servers = session.servers(plan.placement, &["fsync"])?;
    let example = if workload == Workload::Fifo { FIFO } else { NOTIFICATIONS };
    example.compare(session, plan, workload, &servers)
}

pub fn borrow(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let [two, one] = [2, 1].map(|shards| plan.shards(shards));
    let start = |name: &str, placement: &Placement| {
        let mut server = session.subject(placement)?;
        server.name = name.into();
        anyhow::Ok(server)
    };
    let servers = [start("two shards", &two)?, start("one shard", &one)?];
    NOTIFICATIONS.compare(session, Plan { placement: &two, ..plan }, Workload::Borrow, &servers)
}

impl Example {
    fn compare(
        self,
        session: &mut Session<'_>,
        plan: Plan<'_>,
        workload: Workload,
        servers: &[Server],
    ) -> Result<()> {
        let table = Table {
            protocol: plan.options.protocol(),
            spec: plan.table(workload),
            spaces: 0..0,
            borrowed_from: None,
        };
        for server in servers {
            self.install(server, &table)?;
        }
        throughput::compare_shapes(session, plan, workload, servers, |plan, at, shape, run| {
            let load = Load { call: Some(self.call), ..plan.load(workload, &table, shape, run) };
            self.measure(&servers[at], &load, shape)
        })
    }

    fn install(self, server: &Server, table: &Table) -> Result<()> {
        server.eval(include_str!("pushes.lua"), &tuple![])?;
        for (at, space) in self.spaces.iter().enumerate() {
            let core = at % server.placement.server.len();
            let core = if server.is_own { core.into() } else { Value::Nil };
            server.eval("bench_create(...)", &tuple![*space, name_of(table.spec.index), core])?;
        }
        server.eval(self.source, &tuple![])?;
        let (mut client, end) = (server.endpoint.connect()?, KEY_MIN + table.spec.keys);
        for first in (KEY_MIN..end).step_by(FILL_BATCH as usize) {
            interrupt::check()?;
            let last = (first + FILL_BATCH).min(end) - 1;
            let spaces: Value = self.spaces.iter().copied().collect();
            client.call("bench_fill", &tuple![spaces, first, last, ITEMS_KEPT, ITEM_VERSIONS])?;
        }
        Ok(())
    }

    /// A reply cannot show that a count is exact, but the sum of all counts does.
    fn measure(self, server: &Server, load: &Load<'_>, shape: Shape) -> Result<Measurement> {
        let [_, counts] = self.spaces else { return server.measure(load, shape.connections) };
        let total = || {
            let sum = server.eval("return bench_sum(...)", &tuple![*counts])?;
            sum[0].as_u64().context("the unread counts have no sum")
        };
        let before = total()?;
        wait_until_spaces_are_home(server)?;
        server.wait_until_quiet()?;
        let measurement = server.measure(load, shape.connections)?;
        let (pushes, after) = (measurement.outcome.latencies.count(), total()?);
        ensure!(
            after == before + pushes,
            "{pushes} pushes took the unread total of {} from {before} to {after}",
            server.name
        );
        Ok(measurement)
    }
}

/// So that every run pays for borrowing its space.
fn wait_until_spaces_are_home(server: &Server) -> Result<()> {
    let start = Instant::now();
    while server.is_own && server.placement.server.len() > 1 && server.shards_with_spaces()? < 2 {
        ensure!(start.elapsed() < RETURN_LIMIT, "a borrowed space did not return to its shard");
        interrupt::sleep(Duration::from_millis(20))?;
    }
    Ok(())
}
