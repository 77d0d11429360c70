//! Servers in the test's own process: one that takes `Log` calls, and one that takes webhooks.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use roundhouse_formats::scribe::{Origin, Verdict, decode_entries, encode_reply};
use roundhouse_formats::thrift::Reader;

#[derive(Default)]
pub struct State {
    pub messages: Vec<(String, Vec<u8>)>,
    /// It knows nothing of producers, as Scribe does not.
    pub is_scribe: bool,
    /// It closes every connection.
    pub is_down: bool,
    /// It stores calls, and never answers them.
    pub is_mute: bool,
    pub refused_category: Option<&'static str>,
    /// It refuses every so many calls.
    pub refuses_every: Option<usize>,
    calls: usize,
    highest: HashMap<(u128, Vec<u8>), u64>,
}

pub struct Collector {
    pub address: String,
    state: Arc<Mutex<State>>,
}

fn listen(serve: impl Fn(TcpStream) -> Option<()> + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let serve = serve.clone();
            std::thread::spawn(move || serve(socket));
        }
    });
    address
}

impl Collector {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        Self { address: listen(move |socket| answer(socket, &shared)), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn texts(&self) -> Vec<String> {
        self.state().messages.iter().map(|(_, text)| String::from_utf8_lossy(text).into()).collect()
    }

    pub fn count(&self) -> usize {
        self.state().messages.len()
    }
}

fn answer(mut socket: TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut was_refused = false;
    socket.set_nodelay(true).ok()?;
    loop {
        let mut len = [0; 4];
        socket.read_exact(&mut len).ok()?;
        let mut frame = vec![0; u32::from_be_bytes(len) as usize];
        socket.read_exact(&mut frame).ok()?;
        let (mut input, mut entries) = (Reader(&frame), Vec::new());
        let header = input.header().unwrap();
        let origin = decode_entries(input, |entry| entries.push(entry)).unwrap();
        let mut state = Some(state.lock().unwrap()).filter(|state| !state.is_down)?;
        let origin = if state.is_scribe { Origin::default() } else { origin };
        state.calls += usize::from(!entries.is_empty());
        was_refused = was_refused && origin.follows
            || entries.iter().any(|entry| {
                state.refused_category.map(str::as_bytes) == Some(entry.category)
                    || state.refuses_every.is_some_and(|every| state.calls % every == 0)
            });
        for entry in entries.iter().filter(|_| !was_refused) {
            if let Some(producer) = origin.producer {
                let highest = state.highest.entry((producer, entry.category.into())).or_default();
                if entry.number <= *highest {
                    continue;
                }
                *highest = entry.number;
            }
            let category = String::from_utf8_lossy(entry.category).into();
            state.messages.push((category, entry.message.into()));
        }
        let is_answered = !state.is_mute || entries.is_empty();
        drop(state);
        let verdict = if was_refused { Verdict::TryLater } else { Verdict::Ok };
        if is_answered {
            socket.write_all(&encode_reply(header, origin, &verdict)).ok()?;
        }
    }
}

pub struct Webhook {
    pub url: String,
    posts: Arc<Mutex<Vec<serde_json::Value>>>,
}

impl Webhook {
    pub fn start() -> Self {
        let posts = Arc::<Mutex<Vec<_>>>::default();
        let shared = posts.clone();
        let address = listen(move |mut socket| {
            let mut input = BufReader::new(&socket);
            let head =
                input.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let len = head
                .filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
                .last()?;
            shared.lock().unwrap().push(serde_json::from_reader(input.take(len)).unwrap());
            socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").ok()
        });
        Self { url: format!("http://{address}/hook"), posts }
    }

    /// Leaves out the disk, which is as full as the machine happens to be.
    pub fn posts(&self) -> Vec<serde_json::Value> {
        let posts = self.posts.lock().unwrap();
        posts.iter().filter(|post| post["kind"] != "disk_nearly_full").cloned().collect()
    }

    /// Each alert as its kind and state.
    pub fn heard(&self) -> Vec<String> {
        let name = |post: &serde_json::Value| {
            format!("{} {}", post["kind"], post["state"]).replace('"', "")
        };
        self.posts().iter().map(name).collect()
    }
}
