//! One store through many lives of the server, each checked against what the last ones promised.

use std::cell::RefCell;
use std::time::Duration;

use futures::future::{join, join_all};
use roundhouse_formats::tuple;
use roundhouse_io::Fault;
use roundhouse_io::log::Durability;
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_store::Settings;

use crate::process::Process;
use crate::support::history::{Moment, NEVER};
use crate::support::model::Space;
use crate::support::schema::{Request, call};
use crate::support::wire::{survey, tuples};
use crate::support::workload::{CLIENTS, Workload};

pub const DATA: &str = "/srv/data";

#[derive(Clone, Copy, Debug)]
pub enum Chore {
    Snapshot,
    Backup,
}

/// What happens in one life, unless a plan cuts it short.
#[derive(Clone, Debug)]
pub struct Script {
    pub cores: usize,
    pub durability: Option<Durability>,
    pub requests: u64,
    /// Done in turn, spread over the requests.
    pub chores: Vec<Chore>,
    pub snapshot_log_bytes: u64,
    /// Whether it ends as after SIGTERM.
    pub closes: bool,
}

impl Default for Script {
    fn default() -> Self {
        Self {
            cores: 2,
            durability: Some(Durability::Synced),
            requests: 0,
            chores: Vec::new(),
            snapshot_log_bytes: u64::MAX,
            closes: false,
        }
    }
}

impl Script {
    pub fn settings(&self, data: &str) -> Settings {
        Settings {
            data: data.into(),
            cores: self.cores,
            durability: self.durability,
            memory_bytes: 1 << 30,
            tuple_bytes_max: 1 << 20,
            snapshot_log_bytes: self.snapshot_log_bytes,
            snapshot_interval: None,
            first_segment_bytes: 32 << 10,
        }
    }
}

/// What clients were told since the store was last read in full.
struct Promises {
    /// The replies before these moments are safe from a power cut, and from a kill.
    synced_until: Moment,
    written_until: Moment,
    /// Each finished backup, and when it was asked for.
    backups: Vec<(String, Moment)>,
}

pub struct Rig {
    pub machine: Machine,
    pub workload: RefCell<Workload>,
    promises: RefCell<Promises>,
}

impl Rig {
    pub fn new(seed: u64) -> Self {
        let promises = Promises { synced_until: NEVER, written_until: NEVER, backups: Vec::new() };
        let workload = Workload::new(seed, CLIENTS + seed as usize % 3);
        Self { machine: Machine::new(seed), workload: workload.into(), promises: promises.into() }
    }

    /// Starts the server, checks what it recovered, and runs `script`. Returns whether all of that
    /// was done. Only a planned failure may stop the server.
    pub fn live(&self, script: &Script, plan: Plan) -> bool {
        let stop = Process::run(&self.machine, plan, script.settings(DATA), async |process| {
            let found = self.survey(process).await;
            self.workload.borrow_mut().resume(found);
            self.promise_until(script, self.now());
            self.load(process, script).await;
            if script.closes {
                process.on_first_core(async |core| core.close().await).await;
                self.promise_until(script, NEVER);
                // The process lingers for its last replies, and background work goes on.
                self.machine.io().sleep(Duration::from_millis(20)).await;
            }
        });
        match stop {
            Stop::Finished | Stop::Interrupted => {}
            Stop::Failed(Fault::Io { .. } | Fault::Unusable(_)) if plan.fail_at.is_some() => {}
            _ => panic!("{stop:?}"),
        }
        self.check_backups();
        matches!(stop, Stop::Finished)
    }

    pub fn kill(&self) {
        self.machine.kill();
        self.workload.borrow_mut().history.forgive_from(self.promises.borrow().written_until);
    }

    pub fn cut_power(&self) {
        self.machine.cut_power();
        self.workload.borrow_mut().history.forgive_from(self.promises.borrow().synced_until);
    }

    pub fn verify(&self, cores: usize) {
        assert!(self.live(&Script { cores, ..Script::default() }, Plan::default()));
    }

    fn now(&self) -> Moment {
        self.workload.borrow_mut().history.now()
    }

    /// Notes that all before `moment` is durable, whatever else the mode promises.
    fn promise_until(&self, script: &Script, moment: Moment) {
        let promises = &mut *self.promises.borrow_mut();
        (promises.synced_until, promises.written_until) = match script.durability {
            Some(Durability::Synced) => (NEVER, NEVER),
            Some(Durability::Written { .. }) => (moment, NEVER),
            None => (moment, moment),
        };
    }

    async fn survey(&self, process: &Process<'_>) -> Vec<Space> {
        let mut connection = process.connect();
        let select = async |request: Request| tuples(&connection.exchange(&request.frame(0)).await);
        let spaces = self.workload.borrow().spaces();
        survey(spaces, select).await
    }

    pub async fn load(&self, process: &Process<'_>, script: &Script) {
        let (workload, io) = (&self.workload, self.machine.io());
        let first = workload.borrow().sent;
        let sent = || workload.borrow().sent - first;
        let client = async |number| {
            let mut connection = process.connect();
            loop {
                if sent() < script.requests {
                    connection.send(&workload.borrow_mut().requests(number));
                } else if workload.borrow().awaited_by(number) == 0 {
                    return;
                }
                let reply = connection.receive().await;
                workload.borrow_mut().hear(number, &reply);
            }
        };
        let operator = async {
            let mut connection = process.connect();
            for (number, chore) in (1..).zip(&script.chores) {
                while sent() < script.requests * number / (script.chores.len() as u64 + 1) {
                    io.sleep(Duration::from_micros(300)).await;
                }
                let asked = self.now();
                let folder = format!("/backups/{asked}");
                let frame = match chore {
                    Chore::Snapshot => call("box.snapshot", &tuple![], 0),
                    Chore::Backup => call("roundhouse.backup", &tuple![&*folder], 0),
                };
                match (connection.exchange(&frame).await.error(), chore) {
                    (Some(_), _) => workload.borrow_mut().refused += 1,
                    (None, Chore::Snapshot) => self.promise_until(script, asked),
                    (None, Chore::Backup) => {
                        self.promises.borrow_mut().backups.push((folder, asked))
                    }
                }
            }
        };
        join(join_all((0..CLIENTS).map(client)), operator).await;
    }

    /// A backup is a data folder itself, and has to survive a power cut once it is finished.
    fn check_backups(&self) {
        for (folder, asked) in std::mem::take(&mut self.promises.borrow_mut().backups) {
            let copy = self.machine.fork(asked);
            copy.cut_power();
            let settings = Script::default().settings(&folder);
            let stop = Process::run(&copy, Plan::default(), settings, async |process| {
                let found = self.survey(process).await;
                self.workload.borrow().history.copied(asked, &found).expect(&folder);
            });
            assert!(matches!(stop, Stop::Finished), "{folder}: {stop:?}");
        }
    }
}
