//! The workload on a real server, with a thread for each client.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use futures::FutureExt;
use roundhouse_io::client::{Client, ClientError};

use super::Raise;
use super::model::Space;
use super::schema::Request;
use super::server::{Server, wait_until};
use super::wire::survey;
use super::workload::{CLIENTS, Workload};

pub struct Load<'a> {
    workload: Mutex<&'a mut Workload>,
    stopping: AtomicBool,
}

impl<'a> Load<'a> {
    pub fn workload(&self) -> MutexGuard<'_, &'a mut Workload> {
        self.workload.lock().unwrap()
    }

    pub fn wait_for_replies(&self, count: u64) {
        let goal = self.workload().answered + count;
        wait_until("more replies come", || self.workload().answered >= goal);
    }

    fn drive(&self, number: usize, mut client: Client) -> Result<(), ClientError> {
        loop {
            if !self.stopping.load(Ordering::Relaxed) {
                let frames = self.workload().requests(number);
                if let Err(error) = client.send(&frames) {
                    while let Ok(reply) = client.receive() {
                        self.workload().hear(number, &reply);
                    }
                    return Err(error);
                }
            } else if self.workload().awaited_by(number) == 0 {
                return Ok(());
            }
            let reply = client.receive()?;
            self.workload().hear(number, &reply);
        }
    }
}

impl Workload {
    /// Keeps `server` busy while `meanwhile` runs, then waits for the replies that are due. If
    /// `meanwhile` ends the server, the clients end with their connections.
    pub fn during<T>(&mut self, server: Server, meanwhile: impl FnOnce(Server, &Load) -> T) -> T {
        let load = &Load { workload: Mutex::new(self), stopping: AtomicBool::new(false) };
        std::thread::scope(|scope| {
            let _stop = Raise(&load.stopping);
            for number in 0..CLIENTS {
                let client = server.admin();
                scope.spawn(move || match load.drive(number, client) {
                    Err(ClientError::Connection(end)) if end.kind() != ErrorKind::WouldBlock => {}
                    ended => ended.unwrap(),
                });
            }
            meanwhile(server, load)
        })
    }

    /// Has at least `count` more requests answered, and leaves none waiting.
    pub fn run(&mut self, server: Server, count: u64) -> Server {
        let server = self.during(server, |server, load| {
            load.wait_for_replies(count);
            server
        });
        assert!((0..CLIENTS).all(|client| self.awaited_by(client) == 0), "a connection was lost");
        server
    }

    pub fn read_all(&self, server: &Server) -> Vec<Space> {
        let mut client = server.admin();
        let select = async |request: Request| client.exchange(&request.frame(0)).unwrap();
        survey(self.spaces(), select).now_or_never().expect("a blocking client never yields")
    }

    /// Panics unless `server` holds all that it must.
    pub fn verify(&mut self, server: &Server) {
        self.resume(self.read_all(server));
    }
}
