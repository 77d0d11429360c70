//! A bucket in memory, and a layer that makes any bucket misbehave.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::ready;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use roundhouse_io::Io;
use roundhouse_io::bucket::{Attempt, Objects, Refusal};

#[derive(Default)]
pub struct Memory(pub RefCell<BTreeMap<String, Bytes>>);

impl Memory {
    pub fn names(&self, folder: &str) -> Vec<String> {
        self.0.borrow().keys().filter(|name| name.starts_with(folder)).cloned().collect()
    }

    pub fn data_bytes(&self) -> usize {
        self.names("data/").iter().map(|name| self.0.borrow()[name].len()).sum()
    }

    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.0.borrow()[name].to_vec();
        edit(&mut bytes);
        self.0.borrow_mut().insert(name.into(), bytes.into());
    }
}

impl Objects for Memory {
    fn put(&self, name: &str, parts: Vec<Bytes>, only_if_new: bool) -> Attempt<()> {
        let mut objects = self.0.borrow_mut();
        if only_if_new && objects.contains_key(name) {
            return ready(Err(Refusal::Exists)).boxed_local();
        }
        objects.insert(name.into(), parts.concat().into());
        ready(Ok(())).boxed_local()
    }

    fn get(&self, name: &str, range: Option<Range<u64>>) -> Attempt<Bytes> {
        let Range { start, end } = range.unwrap_or(0..u64::MAX);
        let found = self.0.borrow().get(name).filter(|it| start < it.len() as u64).cloned();
        let part = found.map(|it| it.slice(start as usize..it.len().min(end as usize)));
        ready(part.ok_or(Refusal::Missing)).boxed_local()
    }

    fn list(&self, folder: &str) -> Attempt<Vec<(String, u64)>> {
        let sized = |name: String| (name.clone(), self.0.borrow()[&name].len() as u64);
        ready(Ok(self.names(folder).into_iter().map(sized).collect())).boxed_local()
    }

    fn delete(&self, names: Vec<String>) -> Attempt<()> {
        self.0.borrow_mut().retain(|name, _| !names.contains(name));
        ready(Ok(())).boxed_local()
    }
}

#[derive(Clone, Copy)]
pub enum Fate {
    After(Duration),
    Fails,
    /// It takes effect, and seems to have failed.
    LosesAnswer,
}

pub const PROMPT: Fate = Fate::After(Duration::from_millis(1));

/// Decides by a request's method and name.
pub type Rule = Rc<RefCell<Box<dyn FnMut(&str, &str) -> Fate>>>;

pub struct Faulty {
    pub io: Io,
    pub inner: Rc<dyn Objects>,
    pub rule: Rule,
}

impl Faulty {
    fn pass<T: 'static>(
        &self,
        method: &str,
        name: &str,
        request: impl FnOnce(&dyn Objects, &str) -> Attempt<T> + 'static,
    ) -> Attempt<T> {
        let fate = self.rule.borrow_mut()(method, name);
        let (io, inner, name) = (self.io.clone(), self.inner.clone(), name.to_owned());
        let unavailable = Err(Refusal::Failed("503 Service Unavailable".into()));
        async move {
            match fate {
                Fate::After(delay) => io.sleep(delay).then(|()| request(&*inner, &name)).await,
                Fate::Fails => unavailable,
                Fate::LosesAnswer => request(&*inner, &name).map(|_| unavailable).await,
            }
        }
        .boxed_local()
    }
}

impl Objects for Faulty {
    fn put(&self, name: &str, parts: Vec<Bytes>, only_if_new: bool) -> Attempt<()> {
        self.pass("PUT", name, move |inner, name| inner.put(name, parts, only_if_new))
    }

    fn get(&self, name: &str, range: Option<Range<u64>>) -> Attempt<Bytes> {
        self.pass("GET", name, |inner, name| inner.get(name, range))
    }

    fn list(&self, folder: &str) -> Attempt<Vec<(String, u64)>> {
        self.pass("LIST", folder, |inner, folder| inner.list(folder))
    }

    fn delete(&self, names: Vec<String>) -> Attempt<()> {
        self.pass("DELETE", "", |inner, _| inner.delete(names))
    }
}
