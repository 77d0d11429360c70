//! How `roundhouse fs` reaches a volume: through a socket in its folder while it is mounted, and by
//! opening it otherwise. A request and its answer are a line of JSON each.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures::channel::mpsc;
use roundhouse_formats::config::{Address, Mount};
use roundhouse_io::{At, Fault, Io, executor, folder, listener};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Errno, Setup, Volume, local};

const SOCKET: &str = "control.sock";
const REQUEST_BYTES_MAX: u64 = 1 << 20;

/// A path as the user typed it, and as an absolute one. If that lies in the mount it counts, and
/// otherwise the first is taken from the volume's root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place(OsString, OsString);

impl Place {
    pub fn new(path: &Path) -> Self {
        Self(path.into(), std::path::absolute(path).unwrap_or_default().into())
    }

    fn within(&self, point: &Path) -> &[u8] {
        let inside = Path::new(&self.1).strip_prefix(point).ok().filter(|_| point.is_absolute());
        inside.map_or(&*self.0, Path::as_os_str).as_bytes()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    Stats,
    Check {
        read_data: bool,
    },
    Collect,
    Warm(Place),
    /// With an age, only what was deleted since.
    ListTrash(Place, Option<Duration>),
    RestoreTrash(Place, Option<Duration>),
    EmptyTrash,
    Backup(PathBuf),
}

pub(crate) type Answer = Result<Value, String>;
pub(crate) type Call = (Request, std::sync::mpsc::Sender<Answer>);

impl Volume {
    /// Also gives the inodes that have changed.
    pub(crate) async fn answer(&self, request: &Request, changed: &mut Vec<u64>) -> Answer {
        let point = &self.settings.path;
        if !matches!(request, Request::Stats) && self.refresh().await.is_err() {
            return Err("the database failed; the mount's log says how".into());
        }
        let answer = match request {
            Request::Stats => Ok(json!(self.stats().await)),
            Request::Check { read_data } => self.check(*read_data).await.map(|it| json!(it)),
            Request::Collect => self.collect().await.map(|it| json!(it)),
            Request::Warm(place) => self.warm(place.within(point)).await.map(|it| json!(it)),
            Request::ListTrash(place, age) => {
                self.list_trash(place.within(point), *age).await.map(|it| json!(it))
            }
            Request::RestoreTrash(place, age) => {
                let restored = self.restore_trash(place.within(point), *age).await;
                restored.inspect(|it| changed.extend(&it.changed)).map(|it| json!(it))
            }
            Request::EmptyTrash => self.empty_trash(Duration::ZERO).await.map(|it| json!(it)),
            Request::Backup(to) => {
                return self.backup(to).await.map(|it| json!(it)).map_err(|it| it.to_string());
            }
        };
        answer.map_err(|errno| match (errno, request) {
            (Errno::ENOENT | Errno::EINVAL, Request::Warm(place)) => {
                format!("the volume has no {}", place.0.display())
            }
            (Errno::EIO, _) => {
                format!("the bucket {} failed; the mount's log says how", self.bucket.address)
            }
            _ => errno.desc().into(),
        })
    }
}

/// Takes requests until it is dropped.
pub(crate) struct Listener(std::os::fd::OwnedFd, Address);

impl Listener {
    pub fn bind(dir: &Path) -> Result<(Self, mpsc::UnboundedReceiver<Call>), Fault> {
        let (path, (calls, receiver)) = (dir.join(SOCKET), mpsc::unbounded());
        let socket = listener::bind_private(&path).at("listen at", &path)?;
        let accepting = UnixListener::from(socket.try_clone().at("listen at", &path)?);
        let accept = move || {
            for client in accepting.incoming().map_while(Result::ok) {
                let calls = calls.clone();
                drop(std::thread::Builder::new().spawn(move || relay(&client, &calls)));
            }
        };
        std::thread::Builder::new().name("control".into()).spawn(accept).at("listen at", &path)?;
        Ok((Self(socket, Address::Unix(path)), receiver))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        listener::unbind(&self.0, &self.1);
    }
}

fn relay(mut client: &UnixStream, calls: &mpsc::UnboundedSender<Call>) -> std::io::Result<()> {
    let (mut line, (sender, answer)) = (Vec::new(), std::sync::mpsc::channel());
    BufReader::new(client.take(REQUEST_BYTES_MAX)).read_until(b'\n', &mut line)?;
    let answer = serde_json::from_slice(&line)
        .map_err(|error| format!("bad request: {error}"))
        .and_then(|request| {
            drop(calls.unbounded_send((request, sender)));
            answer.recv().unwrap_or_else(|_| Err("the volume was unmounted".into()))
        });
    client.write_all(&serde_json::to_vec(&answer)?)
}

fn unpack<T: DeserializeOwned>(answer: Answer) -> Result<T, Fault> {
    answer
        .and_then(|value| T::deserialize(value).map_err(|it| it.to_string()))
        .map_err(Fault::Unusable)
}

/// `None` if the volume in `dir` is not mounted.
pub(crate) fn ask_mounted<T: DeserializeOwned>(
    dir: &Path,
    request: &Request,
) -> Result<Option<T>, Fault> {
    let path = dir.join(SOCKET);
    let mut mount = match listener::connect_unix(&path) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            return Ok(None);
        }
        connected => connected.at("connect to", &path)?,
    };
    let mut exchange = || {
        writeln!(mount, "{}", serde_json::to_string(request)?)?;
        Ok(serde_json::from_reader(BufReader::new(&mount))?)
    };
    unpack(exchange().at("talk to", &path)?).map(Some)
}

/// Makes the calling thread a core for the length of `work` on the volume in `dir`.
pub(crate) fn on_core<T>(
    dir: &Path,
    work: impl AsyncFnOnce(&Io) -> Result<T, Fault>,
) -> Result<T, Fault> {
    executor::run(None, async |ring| work(&(Rc::new(ring) as Io)).await).at("work on", dir)?
}

/// Has the volume in `dir` answer, whether it is mounted or not.
pub fn ask<T: DeserializeOwned>(dir: &Path, request: &Request) -> Result<T, Fault> {
    if let Some(answer) = ask_mounted(dir, request)? {
        return Ok(answer);
    } else if dir.join(crate::shared::MACHINE).exists() {
        return Err(Fault::Unusable(format!(
            "the shared volume in {} must be mounted first",
            dir.display()
        )));
    } else if !dir.join(local::META).exists() {
        let dir = dir.display();
        return Err(Fault::Unusable(format!(
            "there is no volume in {dir} (name another with --data or --volume)"
        )));
    }
    let dir = &dir.canonicalize().at("find", dir)?;
    let _lock = folder::lock(dir)?;
    let writes =
        matches!(request, Request::Collect | Request::RestoreTrash(..) | Request::EmptyTrash);
    let settings = Mount { read_only: !writes, ..Mount::default() };
    on_core(dir, async |io| {
        let setup = Setup { as_before: true, ..Setup::new(io, dir, settings) };
        setup
            .run(async |volume| {
                let answer = volume.answer(request, &mut Vec::new()).await;
                volume.close().await.and(unpack(answer))
            })
            .await
    })
}

/// Rebuilds the volume in `dir` from the bucket that `settings` name.
pub fn restore(dir: &Path, settings: Mount) -> Result<(), Fault> {
    let _lock = folder::lock(dir)?;
    let dir = &dir.canonicalize().at("find", dir)?;
    on_core(dir, async |io| Setup::new(io, dir, settings).restore().await)
}
