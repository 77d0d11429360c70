//! Reads by primary key through Lua and SQL.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use roundhouse_formats::iproto::reply::Reply;
use roundhouse_formats::iproto::{Header, kind, request, split_frame, sql};
use roundhouse_formats::msgpack::{self, Pack};
use roundhouse_formats::tuple;
use roundhouse_perf::report::Section;

use super::metrics::{RATE, SERVER_CPU};
use super::{Plan, Workload, throughput};
use crate::generator::{Call, KEY_MIN, Load, Operation};
use crate::server::Server;
use crate::session::Session;
use crate::table::{Index, Table, TableSpec};

const LOOP_GETS: u32 = 1_000_000;
const SELECT: &str = "SELECT id, stamp, words FROM bench WHERE id = ?";

pub fn call(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::Call;
    let (servers, tables) = start(session, plan, workload)?;
    throughput::compare_shapes(session, plan, workload, &servers, |plan, at, shape, run| {
        let load = Load { call: Some(Call::Get), ..plan.load(workload, &tables[at], shape, run) };
        servers[at].measure(&load, shape.connections)
    })
}

pub fn sql(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    // Tarantool's SQL reads no other kind of index.
    let (workload, plan) = (Workload::Sql, Plan { index: Index::Tree, ..plan });
    let (servers, tables) = start(session, plan, workload)?;
    throughput::compare_shapes(session, plan, workload, &servers, |plan, at, shape, run| {
        let (id, sockets) = prepared_sockets(&servers[at], shape.connections)?;
        let call = Some(Call::Execute(id));
        let load = Load { call, ..plan.load(workload, &tables[at], shape, run) };
        servers[at].measure_beside(&load, &sockets, || Ok(()))
    })
}

pub fn lua_loop(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::LuaLoop;
    let (servers, _) = start(session, plan, workload)?;
    let last = KEY_MIN + workload.keys(plan.options) - 1;
    let run = |_: &Session<'_>, section: &mut Section, run| {
        for server in &servers {
            let mut client = server.endpoint.connect()?;
            servers.iter().try_for_each(Server::wait_until_quiet)?;
            let (cpu_before, start) = (server.process().cpu_time()?, Instant::now());
            let found = client.call("bench_loop", &tuple![LOOP_GETS, KEY_MIN, last, run]);
            let (elapsed, cpu) = (start.elapsed(), server.process().cpu_time()? - cpu_before);
            let found = found.with_context(|| format!("the loop on {} failed", server.name))?;
            ensure!(found == [LOOP_GETS.into()], "{} found only {found:?} tuples", server.name);
            section.record(&server.name, RATE, f64::from(LOOP_GETS) / elapsed.as_secs_f64());
            section.record(&server.name, SERVER_CPU, cpu.as_secs_f64() / f64::from(LOOP_GETS));
        }
        Ok(())
    };
    let section = plan.section(workload).with("gets", LOOP_GETS);
    session.measure(workload.runs(plan.options), section, run, |_| ())
}

/// Servers that each have the whole table in one space, and the functions that read it.
fn start(
    session: &Session<'_>,
    plan: Plan<'_>,
    workload: Workload,
) -> Result<(Vec<Server>, Vec<Table>)> {
    let servers = session.servers(plan.placement, &["fsync"])?;
    let install = |server: &Server| {
        let table = Table::empty(server, TableSpec { spaces: 1, ..plan.table(workload) })?;
        server.eval(include_str!("lookups.lua"), &tuple![table.spaces.start])?;
        server.for_each_key(&table, Operation::Insert)?;
        Ok(table)
    };
    let tables = servers.iter().map(install).collect::<Result<_>>()?;
    Ok((servers, tables))
}

/// A statement belongs to the sessions that prepared it, and has the same id in all of them.
fn prepared_sockets(server: &Server, count: usize) -> Result<(u64, Vec<OwnedFd>)> {
    let (mut id, mut sockets) = (0, Vec::new());
    for _ in 0..count {
        let mut socket = File::from(server.endpoint.connect()?.into_socket());
        id = prepare(&mut socket).with_context(|| format!("PREPARE failed on {}", server.name))?;
        sockets.push(socket.into());
    }
    Ok((id, sockets))
}

fn prepare(socket: &mut File) -> Result<u64> {
    let mut bytes = Vec::new();
    request::encode(kind::PREPARE, 0, &mut bytes, |out| {
        out.pack_map(1).pack_uint(sql::TEXT).pack_str(SELECT.as_bytes());
    });
    socket.write_all(&bytes)?;
    bytes.clear();
    let frame = loop {
        if let Some((frame, _)) = split_frame(&bytes)? {
            break frame;
        }
        ensure!(Read::take(&*socket, 1).read_to_end(&mut bytes)? > 0, "the server hung up");
    };
    if let Some(error) = Reply::decode(frame)?.error() {
        return Err(error.into());
    }
    let body = msgpack::decode(Header::decode(frame)?.1)?;
    let mut pairs = body.as_map().into_iter().flatten();
    let id = pairs.find(|(name, _)| name.as_u64() == Some(sql::STATEMENT_ID));
    id.and_then(|(_, id)| id.as_u64()).context("the statement has no id")
}
