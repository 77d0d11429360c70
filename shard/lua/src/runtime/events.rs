//! Keys that `box.broadcast` sets and that clients and `box.watch` follow. A watcher hears the
//! latest value, and no other until it has acknowledged that one, so nothing queues up.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};

use roundhouse_formats::msgpack::{self, Reader, Value};

use super::{push_function, runtime};
use crate::state::Module;
use crate::{Options, Outcome, Stack, decode, encode};

const NIL: &[u8] = &[0xc0];

pub(super) const MODULE: Module = Module {
    name: c"internal.events",
    source: include_str!("events.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"broadcast", broadcast),
            (c"watch", watch),
            (c"unwatch", |stack| {
                let id = stack.number_argument(1)? as u64;
                runtime().events.of_lua.borrow_mut().remove(&id);
                Ok(0)
            }),
        ])
    },
};

#[derive(Default)]
struct Topic {
    /// As MessagePack. Nil is absent.
    value: Option<Rc<[u8]>>,
    watchers: BTreeMap<u64, Weak<Watcher>>,
}

#[derive(Default)]
pub struct Events {
    topics: RefCell<HashMap<Vec<u8>, Topic>>,
    last_id: Cell<u64>,
    of_lua: RefCell<HashMap<u64, Rc<Watcher>>>,
    schema_version: Cell<u32>,
}

type Notify = Box<dyn Fn(&Rc<Watcher>, Option<Rc<[u8]>>)>;

/// It watches until it is dropped.
pub struct Watcher {
    id: u64,
    pub key: Vec<u8>,
    notify: Notify,
    is_busy: Cell<bool>,
    is_behind: Cell<bool>,
}

impl Events {
    /// The watcher hears the present value at once.
    pub fn watch(&self, key: &[u8], notify: Notify) -> Rc<Watcher> {
        self.last_id.update(|id| id + 1);
        let (id, key) = (self.last_id.get(), key.to_vec());
        let watcher =
            Rc::new(Watcher { id, key, notify, is_busy: false.into(), is_behind: true.into() });
        let mut topics = self.topics.borrow_mut();
        topics.entry(watcher.key.clone()).or_default().watchers.insert(id, Rc::downgrade(&watcher));
        drop(topics);
        watcher.acknowledge();
        watcher
    }

    fn broadcast(&self, key: &[u8], value: &[u8]) {
        let watchers = self.change(key, |topic| {
            topic.value = (value != NIL).then(|| value.into());
            Vec::from_iter(topic.watchers.values().filter_map(Weak::upgrade))
        });
        for watcher in watchers {
            watcher.is_behind.set(true);
            if !watcher.is_busy.get() {
                watcher.acknowledge();
            }
        }
    }

    /// Keeps the key `box.schema` up to date.
    #[inline]
    pub fn note_schema_version(&self, version: u32) {
        if self.schema_version.replace(version) != version {
            let value = Value::Map(vec![("version".into(), version.into())]);
            self.broadcast(b"box.schema", &msgpack::encode(&value));
        }
    }

    fn change<T>(&self, key: &[u8], change: impl FnOnce(&mut Topic) -> T) -> T {
        let mut topics = self.topics.borrow_mut();
        let topic = topics.entry(key.into()).or_default();
        let result = change(topic);
        if topic.value.is_none() && topic.watchers.is_empty() {
            topics.remove(key);
        }
        result
    }
}

impl Watcher {
    /// Asks for the next value.
    pub fn acknowledge(self: &Rc<Self>) {
        self.is_busy.set(self.is_behind.take());
        if self.is_busy.get() {
            (self.notify)(self, runtime().events.change(&self.key, |topic| topic.value.clone()));
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        runtime().events.change(&self.key, |topic| topic.watchers.remove(&self.id));
    }
}

fn broadcast(stack: Stack) -> Outcome {
    let mut value = Vec::new();
    stack.set_top(2);
    encode::encode(stack, 2, &Options::DEFAULT, &mut value)?;
    runtime().events.broadcast(stack.bytes_argument(1)?, &value);
    Ok(0)
}

fn watch(stack: Stack) -> Outcome {
    let events = &runtime().events;
    let watcher = events.watch(stack.bytes_argument(1)?, Box::new(notify_lua));
    events.of_lua.borrow_mut().insert(watcher.id, watcher.clone());
    stack.return_number(watcher.id as f64)
}

fn notify_lua(watcher: &Rc<Watcher>, value: Option<Rc<[u8]>>) {
    let (id, watcher) = (watcher.id, Rc::downgrade(watcher));
    let run = move |stack: Stack| {
        push_function(stack, c"internal.events", c"notify");
        stack.push_number(id as f64);
        if let Some(value) = &value {
            decode::decode(stack, &mut Reader::new(value), &Options::DEFAULT)?;
        }
        stack.call(stack.top() - 1, 0);
        Ok(())
    };
    runtime().spawn(run, move |result| {
        result.unwrap_or_else(|error| tracing::error!("a watcher failed: {error}"));
        watcher.upgrade().iter().for_each(Watcher::acknowledge);
    });
}
