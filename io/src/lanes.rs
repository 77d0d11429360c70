//! Spreading one core's transfers and checksums over the other CPUs, each with a ring of its own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures::channel::{mpsc, oneshot};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt};

use crate::{Access, Fault, File, Io, executor};

type Job = Box<dyn FnOnce(Rc<Lane>) -> LocalBoxFuture<'static, ()> + Send>;

/// What a job has to work with, wherever it runs.
pub struct Lane {
    io: Io,
    files: RefCell<HashMap<PathBuf, File>>,
}

impl Lane {
    fn new(io: Io) -> Rc<Self> {
        Rc::new(Self { io, files: RefCell::default() })
    }

    /// An existing file, which stays open on this lane.
    pub async fn file(&self, path: &Path) -> Result<File, Fault> {
        if let Some(file) = self.files.borrow().get(path) {
            return Ok(file.clone());
        }
        let file = File::open(&self.io, path.into(), Access::Overwrite).await?;
        Ok(self.files.borrow_mut().entry(path.into()).or_insert(file).clone())
    }
}

/// The lanes end when this is dropped. Callers bound the jobs that they have under way.
pub struct Lanes {
    pub here: Rc<Lane>,
    others: Vec<mpsc::UnboundedSender<Job>>,
}

impl Lanes {
    /// Starts a pinned thread for each of `cpus`. With none, jobs run on the caller's core.
    pub fn start(io: &Io, cpus: &[usize]) -> io::Result<Self> {
        let start = |&cpu: &usize| {
            let (sender, jobs) = mpsc::unbounded::<Job>();
            let (started, outcome) = std::sync::mpsc::channel();
            std::thread::Builder::new().name(format!("lane-{cpu}")).spawn(move || {
                let ran = executor::run(Some(cpu), |ring| {
                    let (lane, _) = (Lane::new(Rc::new(ring)), started.send(Ok(())));
                    jobs.for_each_concurrent(None, move |job| job(lane.clone()))
                });
                drop(started.send(ran));
            })?;
            outcome.recv().expect("a lane says how its start went").map(|()| sender)
        };
        let others = cpus.iter().map(start).collect::<io::Result<_>>()?;
        Ok(Self { here: Lane::new(io.clone()), others })
    }

    /// Runs `job` on the lane that `key` picks.
    pub async fn run<T: Send + 'static>(
        &self,
        key: u64,
        job: impl AsyncFnOnce(Rc<Lane>) -> T + Send + 'static,
    ) -> T {
        let Some(at) = (key as usize).checked_rem(self.others.len()) else {
            return job(self.here.clone()).await;
        };
        let (done, result) = oneshot::channel();
        let job: Job = Box::new(|lane| async { drop(done.send(job(lane).await)) }.boxed_local());
        self.others[at].unbounded_send(job).expect("a lane lasts as long as its sender");
        result.await.expect("a lane finishes its jobs")
    }
}
