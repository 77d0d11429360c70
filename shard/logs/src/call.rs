//! Messages that are taken or refused together, sorted by the core that owns their category.

use roundhouse_formats::stored::messages::put_message;

use crate::settings::{Settings, owner, shown};

const NAME_BYTES_MAX: usize = 16 << 10;

/// Consecutive messages of one category: its name, and then their entries.
pub(crate) struct Run {
    name_at: u32,
    entries_at: u32,
    end: u32,
    pub count: u32,
    pub first_number: u64,
}

/// One core's part of a call.
#[derive(Default)]
pub(crate) struct Parcel {
    pub core: usize,
    pub bytes: Vec<u8>,
    pub runs: Vec<Run>,
    pub producer: Option<u128>,
    pub spool: u32,
}

impl Parcel {
    #[inline]
    pub fn name(&self, run: &Run) -> &[u8] {
        &self.bytes[run.name_at as usize..run.entries_at as usize]
    }

    #[inline]
    pub fn entries(&self, run: &Run) -> &[u8] {
        &self.bytes[run.entries_at as usize..run.end as usize]
    }
}

pub struct Call {
    pub(crate) parcels: Vec<Parcel>,
    /// The parcel that the last message went to.
    current: usize,
    cores: usize,
    expected_bytes: usize,
    run_bytes_max: usize,
    message_bytes_max: usize,
    bytes_max: usize,
    bytes: usize,
    pub(crate) count: u64,
    /// The first limit that the call broke. It is then refused whole.
    pub(crate) refusal: Option<String>,
    /// Only numbers above all that were stored for this producer and category are stored.
    pub producer: Option<u128>,
    /// The Scribe spool that the messages come from, or 0.
    pub(crate) spool: u32,
}

impl Call {
    pub(crate) fn new(settings: &Settings, expected_bytes: usize) -> Self {
        Self {
            parcels: Vec::new(),
            current: 0,
            cores: settings.cores,
            expected_bytes,
            // Blocks are made of whole runs.
            run_bytes_max: settings.block_bytes / 8,
            message_bytes_max: settings.config.max_message_size.0 as usize,
            bytes_max: settings.config.max_call_size.0 as usize,
            bytes: 0,
            count: 0,
            refusal: None,
            producer: None,
            spool: 0,
        }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn push(&mut self, category: &[u8], message: &[u8]) {
        self.push_numbered(category, message, self.count + 1);
    }

    #[inline]
    pub fn push_numbered(&mut self, category: &[u8], message: &[u8], number: u64) {
        self.bytes += message.len() + 1;
        self.count += 1;
        if message.len() > self.message_bytes_max || self.bytes > self.bytes_max {
            return self.refuse_size(category, message.len());
        }
        let continues = self.parcels.get(self.current).is_some_and(|parcel| {
            parcel.runs.last().is_some_and(|run| {
                run.first_number + u64::from(run.count) == number
                    && parcel.entries(run).len() < self.run_bytes_max
                    && parcel.name(run) == category
            })
        });
        if !continues {
            if category.len() > NAME_BYTES_MAX {
                return self.refuse_size(category, message.len());
            }
            self.start_run(category, number);
        }
        let parcel = &mut self.parcels[self.current];
        put_message(&mut parcel.bytes, message);
        let run = parcel.runs.last_mut().expect("a run was started");
        (run.end, run.count) = (parcel.bytes.len() as u32, run.count + 1);
    }

    fn start_run(&mut self, category: &[u8], first_number: u64) {
        let core = owner(category, self.cores);
        self.current = self.parcels.iter().position(|it| it.core == core).unwrap_or_else(|| {
            let bytes = Vec::with_capacity(std::mem::take(&mut self.expected_bytes));
            self.parcels.push(Parcel { core, bytes, ..Parcel::default() });
            self.parcels.len() - 1
        });
        let parcel = &mut self.parcels[self.current];
        let name_at = parcel.bytes.len() as u32;
        parcel.bytes.extend_from_slice(category);
        self.bytes += category.len();
        let end = parcel.bytes.len() as u32;
        parcel.runs.push(Run { name_at, entries_at: end, end, count: 0, first_number });
    }

    #[cold]
    fn refuse_size(&mut self, category: &[u8], message_bytes: usize) {
        let (message_max, call_max) = (self.message_bytes_max, self.bytes_max);
        self.refusal.get_or_insert_with(|| match shown(category) {
            name if category.len() > NAME_BYTES_MAX => {
                format!("the category that starts {name} is longer than {NAME_BYTES_MAX} bytes")
            }
            name if message_bytes > message_max => format!(
                "a message of {message_bytes} bytes in {name} is over logs.max_message_size, {message_max} bytes"
            ),
            _ => format!("the call is over logs.max_call_size, {call_max} bytes"),
        });
    }
}
