//! Answering what another member asks on a link.

use std::rc::Rc;

use roundhouse_formats::replication::{Id, Kind, Report, Request, Versions};
use roundhouse_io::Fault;
use roundhouse_io::process::uptime;
use roundhouse_store::Core;

use crate::hub::Command;
use crate::inbound::{Accepted, SILENCE_MAX};
use crate::link::Link;
use crate::trouble::{Outcome, Trouble, refused, within};
use crate::{Hub, copy, ship};

pub(crate) async fn serve(
    core: &Rc<Core>,
    hub: &Hub,
    mut link: Link<Accepted>,
) -> Result<(), Fault> {
    // If the last word cannot be sent, there is no one to tell.
    match answer_all(core, hub, &mut link).await {
        Err(Trouble::Fatal(fault)) => return Err(fault),
        Err(Trouble::Trimmed) => drop(link.send(Kind::Trimmed, &[]).await),
        Err(Trouble::Refused(cause)) => drop(link.send(Kind::Refusal, cause.as_bytes()).await),
        Ok(()) | Err(Trouble::Silence | Trouble::Gone(_)) => {}
    }
    Ok(())
}

async fn answer_all(core: &Rc<Core>, hub: &Hub, link: &mut Link<Accepted>) -> Outcome {
    let io = &core.io;
    link.send_record(&Versions::OWN).await?;
    Versions::OWN.agree(within(io, SILENCE_MAX, link.receive_record()).await?)?;
    loop {
        match within(io, SILENCE_MAX, link.receive_record()).await? {
            Request::Ask => {}
            Request::Report(report) => hear(hub, report)?,
            Request::Fence { set, term, candidate } => {
                check_set(hub, set)?;
                hub.command(Command::Fence(term, candidate)).await?;
            }
            Request::HandOver { set, to } => {
                check_set(hub, set)?;
                hub.command(Command::HandOver(to)).await?;
            }
            Request::Copy { uses_etcd, is_async } => {
                check_etcd(hub, uses_etcd, is_async)?;
                if !hub.is_member() {
                    // A set that needs this replica before it can serve has been founded too.
                    let founded = hub.command(Command::Found).await;
                    founded.or_else(|cause| if hub.is_member() { Ok(()) } else { Err(cause) })?;
                }
                return copy::send(core, hub, link).await;
            }
            Request::Lane { member, term, lane, offset } => {
                return ship::serve(io, hub, link, member, (term, lane), offset).await;
            }
        }
        link.send_record(&hub.standing()).await?;
    }
}

fn check_set(hub: &Hub, set: Id) -> Outcome {
    if hub.is_member() && hub.set() == set {
        return Ok(());
    }
    refused(
        "it belongs to another replica set, or its data was wiped or restored; to join it, start with an empty data folder",
    )
}

fn check_etcd(hub: &Hub, uses_etcd: bool, is_async: bool) -> Outcome {
    match (hub.settings.etcd.is_some(), uses_etcd) {
        (true, false) if !is_async => {
            refused("its set fails over through etcd: give --etcd, or --async")
        }
        (false, true) => refused("it was started without --etcd"),
        _ => Ok(()),
    }
}

fn hear(hub: &Hub, report: Report) -> Outcome {
    check_set(hub, report.set)?;
    check_etcd(hub, report.uses_etcd, report.is_async)?;
    let mut state = hub.state();
    if report.member.id == state.membership.member {
        return refused(
            "it has this server's id: it is this server, or one's folder is a copy of the other's",
        );
    }
    Ok(state.roster().map_or(Ok(()), |roster| roster.hear(report, uptime()))?)
}
