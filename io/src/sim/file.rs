//! A file's bytes, as a reader sees them and as the device holds them.

use fastrand::Rng;

const SECTOR_BYTES: usize = 512;

#[derive(Clone)]
enum Change {
    Cut(usize),
    Write {
        offset: usize,
        bytes: Vec<u8>,
    },
    /// Through the page cache, where the file system protects the bytes before it.
    Append {
        offset: usize,
        bytes: Vec<u8>,
    },
}

#[derive(Clone, Default)]
pub(super) struct Contents {
    pub cached: Vec<u8>,
    durable: Vec<u8>,
    /// Oldest first, each with the disk's count of changes at the time.
    unsynced: Vec<(u64, Change)>,
}

fn put(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    file.resize(file.len().max(offset + bytes.len()), 0);
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

impl Contents {
    pub fn cut(&mut self, stamp: u64, len: usize) {
        self.cached.truncate(len);
        self.unsynced.push((stamp, Change::Cut(len)));
    }

    pub fn append(&mut self, stamp: u64, bytes: Vec<u8>) {
        let offset = self.cached.len();
        self.cached.extend_from_slice(&bytes);
        self.unsynced.push((stamp, Change::Append { offset, bytes }));
    }

    pub fn write(&mut self, stamp: u64, offset: usize, bytes: &[u8]) {
        put(&mut self.cached, offset, bytes);
        self.unsynced.push((stamp, Change::Write { offset, bytes: bytes.into() }));
    }

    /// Makes these bytes durable, and no others.
    pub fn write_through(&mut self, offset: usize, bytes: &[u8]) {
        // The write's place in the file is durable with it, so an emptying cannot be undone.
        if let Some(last) = self.unsynced.iter().rposition(|(_, it)| matches!(it, Change::Cut(0))) {
            self.unsynced.drain(..=last);
            self.durable.clear();
        }
        put(&mut self.cached, offset, bytes);
        put(&mut self.durable, offset, bytes);
        for (_, change) in &mut self.unsynced {
            if let Change::Write { offset: start, bytes: older } = change {
                let (from, to) =
                    (offset.max(*start), (offset + bytes.len()).min(*start + older.len()));
                if from < to {
                    older[from - *start..to - *start]
                        .copy_from_slice(&bytes[from - offset..to - offset]);
                }
            }
        }
    }

    /// Makes the changes up to `stamp` durable.
    pub fn sync(&mut self, stamp: u64) {
        for (_, change) in self.unsynced.extract_if(.., |(made, _)| *made <= stamp) {
            match change {
                Change::Cut(len) => self.durable.truncate(len),
                Change::Write { offset, bytes } | Change::Append { offset, bytes } => {
                    put(&mut self.durable, offset, &bytes)
                }
            }
        }
    }

    /// Each unsynced write is kept, dropped or torn, whatever became of those before it.
    pub fn lose_unsynced(&mut self, block_bytes: usize, random: &mut Rng) {
        if self.unsynced.is_empty() {
            return;
        }
        let file = &mut self.durable;
        let drop_all = random.u8(..4) == 0;
        for (_, change) in self.unsynced.drain(..).filter(|_| !drop_all) {
            match (change, random.u8(..8)) {
                (_, 0..3) => {}
                (Change::Cut(len), _) => file.truncate(len),
                (Change::Write { offset, bytes } | Change::Append { offset, bytes }, 3..5) => {
                    put(file, offset, &bytes)
                }
                (Change::Write { offset, bytes }, 5..7) | (Change::Append { offset, bytes }, _) => {
                    for (sector, bytes) in bytes.chunks(SECTOR_BYTES).enumerate() {
                        if random.bool() {
                            put(file, offset + sector * SECTOR_BYTES, bytes);
                        }
                    }
                }
                // A device that loses power in mid-write can spoil any sector of the block.
                (Change::Write { offset, bytes }, _) => {
                    put(file, offset, &bytes);
                    let end = (offset + bytes.len()).next_multiple_of(block_bytes).min(file.len());
                    let blocks = &mut file[offset - offset % block_bytes..end];
                    let sector = random.choice(blocks.chunks_mut(SECTOR_BYTES));
                    random.fill(sector.expect("writes are not empty"));
                }
            }
        }
        self.cached.clone_from(file);
    }
}
