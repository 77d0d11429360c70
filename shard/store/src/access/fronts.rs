//! Running a write of memcached or the 2011 protocol in a fiber, for the sake of its space's triggers.

use std::sync::Arc;

use roundhouse_formats::definition::SpaceDef;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::{Error, Result};
use roundhouse_spaces::data::Data;

use super::Access;
use crate::fronts::{Front, Legacy, Memcached, Table, serial};
use crate::{Client, Core, Protocol, Replies};

struct Triggered<'a> {
    access: &'a Access,
    def: Arc<SpaceDef>,
    serial: u64,
    tuple: Vec<u8>,
}

impl Table for Triggered<'_> {
    fn def(&self) -> &Arc<SpaceDef> {
        &self.def
    }

    fn serial(&self) -> u64 {
        self.serial
    }

    fn get(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        let state = &mut *self.access.state();
        state.space(self.def.id).get(0, key)?.unwrap_or_default().clone_into(&mut self.tuple);
        Ok(Some(&self.tuple[..]).filter(|tuple| !tuple.is_empty()))
    }

    fn write<'a>(&'a mut self, kind: u64, request: &SpaceRequest<'a>) -> Result<Option<&'a [u8]>> {
        self.tuple.clear();
        self.access.write(
            kind,
            &SpaceRequest { space: self.def.id, ..*request },
            &mut self.tuple,
        )?;
        Ok(Some(&self.tuple[..]).filter(|tuple| !tuple.is_empty()))
    }
}

impl Access {
    fn table(&self, id: u32) -> Result<Triggered<'_>> {
        self.enter(id)?;
        let state = &mut *self.state();
        let (def, serial) = (state.space(id).def().clone(), serial(state.space(id)));
        state.catalog.check_write(self.user(), &def)?;
        self.saw(state.space(id).last_position());
        Ok(Triggered { access: self, def, serial, tuple: Vec::new() })
    }
}

fn answer<F: Front>(front: &F, frame: &[u8], access: Result<&Access, Error>) -> Replies {
    let mut replies = Replies::default();
    let result = access.and_then(|access| {
        let (_, space) = F::split(frame).expect("it is whole");
        front.write(frame, &mut access.table(space)?, &mut Vec::new(), &mut replies.tail)
    });
    if let Err(error) = &result {
        front.refuse(frame, error, &mut replies.tail);
    }
    let place = F::number(frame).map(|number| (number, replies.tail.len()));
    replies.note_answer(F::kind(frame), result.is_err(), frame.len(), place);
    replies
}

impl Core {
    /// Runs one diverted frame of a client that does not speak IPROTO, or refuses it with the error
    /// that is given in place of the fiber's access.
    pub fn answer_diverted(
        &self,
        client: &Client,
        frame: &[u8],
        access: Result<&Access, Error>,
    ) -> Replies {
        match client.protocol {
            Protocol::Memcached { value_bytes_max } => {
                answer(&Memcached { core: self, value_bytes_max }, frame, access)
            }
            Protocol::Legacy => answer(&Legacy { client }, frame, access),
            Protocol::Iproto => unreachable!("its requests run as procedures do"),
        }
    }
}
