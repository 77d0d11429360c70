//! A Scribe client that hides nothing, and the ledger's senders on a real server.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::scribe::{Entry, LogCall, Origin, Reply, Verdict};
use roundhouse_formats::thrift::{self, Header, Purpose, Reader, Write as _, kind};
use roundhouse_formats::tuple;
use roundhouse_logs::{Page, Query, Start};

use super::Raise;
use super::ledger::{Batch, KEPT, Ledger, SENDERS};
use super::server::{PATIENCE, Server, wait_until};

pub struct Sender(pub TcpStream);

pub fn log_call(entries: &[(&[u8], &[u8])]) -> Vec<u8> {
    let mut call = LogCall::new(Origin::default());
    entries
        .iter()
        .for_each(|&(category, message)| call.push(Entry { category, message, number: 0 }));
    call.finish()
}

impl Sender {
    pub fn try_connect(address: &str) -> io::Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(socket))
    }

    pub fn to(server: &Server) -> Self {
        Self::try_connect(&server.scribe).unwrap()
    }

    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut frame = vec![0; 4];
        self.0.read_exact(&mut frame)?;
        frame.resize(thrift::frame_bytes(&frame).unwrap(), 0);
        self.0.read_exact(&mut frame[4..]).map(|()| frame)
    }

    pub fn exchange(&mut self, frame: &[u8]) -> io::Result<Vec<u8>> {
        self.0.write_all(frame).and_then(|()| self.receive())
    }

    pub fn try_log(&mut self, entries: &[(&[u8], &[u8])]) -> Verdict {
        Reply::decode(&self.exchange(&log_call(entries)).unwrap()).unwrap().verdict
    }

    #[track_caller]
    pub fn log(&mut self, category: impl AsRef<[u8]>, messages: &[impl AsRef<[u8]>]) {
        let entries = Vec::from_iter(messages.iter().map(|it| (category.as_ref(), it.as_ref())));
        assert_eq!(self.try_log(&entries), Verdict::Ok);
    }

    pub fn send(&mut self, batch: &Batch) -> io::Result<Verdict> {
        let mut call = LogCall::new(Origin { producer: batch.producer, follows: false });
        for (category, message, number) in &batch.entries {
            call.push(Entry { category: category.as_bytes(), message, number: *number });
        }
        Ok(Reply::decode(&self.exchange(&call.finish())?).unwrap().verdict)
    }

    /// Sends an fb303 call.
    pub fn tell(&mut self, method: &str, arguments: &[&str]) {
        let method = method.as_bytes();
        let call = Header { method, purpose: Purpose::Call, sequence: 7, is_strict: true };
        let frame = call.frame(|out| {
            for (id, argument) in (1..).zip(arguments) {
                out.put_field(kind::STRING, id);
                out.put_string(argument.as_bytes());
            }
        });
        self.0.write_all(&frame).unwrap();
    }

    /// The answer to an fb303 call, if that is a number or a string.
    pub fn ask(&mut self, method: &str, arguments: &[&str]) -> Value {
        self.tell(method, arguments);
        let frame = self.receive().unwrap();
        let mut reply = Reader(&frame[4..]);
        assert_eq!(reply.header().unwrap().method, method.as_bytes());
        match reply.field().unwrap() {
            Some((kind::I32, _)) => reply.i32().unwrap().into(),
            Some((kind::I64, _)) => reply.i64().unwrap().into(),
            Some((kind::STRING, _)) => String::from_utf8_lossy(reply.string().unwrap()).into(),
            _ => Value::Nil,
        }
    }

    pub fn counter(&mut self, name: &str) -> u64 {
        self.ask("getCounter", &[name]).as_u64().unwrap()
    }
}

/// Appends the messages of a page.
pub fn unpack(page: &Page, messages: &mut Vec<Vec<u8>>) {
    for block in &page.blocks {
        let mut scratch = Vec::new();
        let new = block.messages(&mut scratch).unwrap().filter(|it| it.offset >= page.from);
        messages.extend(new.map(|message| message.bytes.to_vec()));
    }
}

/// The files in a folder that are not links, in the order of their names.
pub fn files_in(folder: &Path) -> Vec<Vec<u8>> {
    let entries = std::fs::read_dir(folder).into_iter().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.sort();
    paths.iter().filter(|it| !it.is_symlink()).map(|it| std::fs::read(it).unwrap()).collect()
}

impl Server {
    /// All that can be read of a category, which need not exist.
    pub fn messages(&self, category: impl AsRef<[u8]>) -> Vec<Vec<u8>> {
        let (mut admin, mut messages) = (self.admin(), Vec::new());
        let (category, wait) = (category.as_ref().into(), Duration::from_millis(1));
        let mut query = Query { category, start: Start::Offset(0), wait };
        loop {
            let reply = admin.call("roundhouse.log.read", &query.to_value()).unwrap().remove(0);
            let page = Page::from_value(reply).unwrap();
            unpack(&page, &mut messages);
            if page.next >= page.end {
                return messages;
            }
            query.start = Start::Offset(page.next);
        }
    }

    pub fn categories(&self) -> Vec<Value> {
        self.admin().call("roundhouse.log.list", &tuple![]).unwrap().remove(0).try_into().unwrap()
    }

    pub fn wait_for_stores(&self) {
        let is_done = |category: &Value| category["backlog"].as_u64() == Some(0);
        wait_until("the stores catch up", || {
            std::thread::sleep(Duration::from_millis(10));
            self.categories().iter().all(is_done)
        });
    }
}

pub struct Traffic<'a>(Mutex<&'a mut Ledger>);

impl Traffic<'_> {
    pub fn wait_for_oks(&self, count: u64) {
        let goal = self.0.lock().unwrap().taken_calls + count;
        wait_until("more calls are taken", || self.0.lock().unwrap().taken_calls >= goal);
    }

    pub fn refused_calls(&self) -> u64 {
        self.0.lock().unwrap().refused_calls
    }
}

impl Ledger {
    /// Sends to `address` while `meanwhile` runs, connecting again after every break.
    pub fn during<T>(&mut self, address: &str, meanwhile: impl FnOnce(&Traffic<'_>) -> T) -> T {
        let (traffic, is_over) = (&Traffic(Mutex::new(self)), &AtomicBool::new(false));
        let send = move |number| -> io::Result<()> {
            let mut sender = Sender::try_connect(address)?;
            while !is_over.load(Ordering::Relaxed) {
                let batch = traffic.0.lock().unwrap().next_call(number);
                let verdict = sender.send(&batch)?;
                assert!(!matches!(verdict, Verdict::Refused(_)), "{verdict:?}");
                traffic.0.lock().unwrap().hear(&batch, verdict == Verdict::Ok);
                // A steady pace keeps the ledger small, however slow the test is.
                std::thread::sleep(Duration::from_micros(500));
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let _stop = Raise(is_over);
            for number in 0..SENDERS {
                scope.spawn(move || {
                    while send(number).is_err() && !is_over.load(Ordering::Relaxed) {
                        std::thread::sleep(Duration::from_millis(5));
                    }
                });
            }
            meanwhile(traffic)
        })
    }

    /// For a server that runs `ledger::scribe_conf(out)`.
    pub fn verify(&self, server: &Server, out: &Path) {
        KEPT.into_iter().for_each(|name| self.check(name, &server.messages(name)));
        server.wait_for_stores();
        // A rotation may follow the last write.
        let has_settled = |file: &Vec<u8>| file.len() <= 9000;
        wait_until("the files rotate", || {
            files_in(&out.join("alone")).last().is_none_or(has_settled)
        });
        self.check_files(|folder| files_in(&out.join(folder)));
    }
}
