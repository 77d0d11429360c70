//! The messages that a store takes next.

use roundhouse_formats::stored::messages::{Position, entry_bytes};
use roundhouse_io::yield_now;

use super::Job;

const READ_BYTES: usize = 512 << 10;

impl Job<'_> {
    /// Gives `take` the committed messages from the cursor on that belong in this store, with their
    /// offsets, until it returns `false`, offset `end` is reached or `bytes_max` have been passed.
    /// Returns the position after the last.
    pub(super) async fn gather(
        &self,
        end: u64,
        bytes_max: usize,
        mut take: impl FnMut(u64, &[u8]) -> bool,
    ) -> Result<Position, String> {
        let (plan, committed) = (self.plan, self.category.state.borrow().committed);
        let (mut at, end) = (self.cursor.position, end.min(committed.offset));
        let (bytes_end, mut scratch) = (at.bytes + bytes_max as u64, Vec::new());
        'reading: while at.offset < end {
            let wanted = READ_BYTES.min((bytes_end - at.bytes) as usize);
            let blocks = self.collector.blocks_from(self.category, at.offset, wanted).await;
            let blocks = blocks.map_err(|fault| fault.with_advice())?;
            if blocks.is_empty() {
                at.offset = end;
            }
            for block in blocks {
                for message in block.messages(&mut scratch).map_err(|it| it.to_string())? {
                    if message.offset < at.offset {
                        continue;
                    }
                    if message.offset >= end {
                        at.offset = end;
                        break 'reading;
                    }
                    at = Position {
                        offset: message.offset + 1,
                        bytes: at.bytes + entry_bytes(message.bytes),
                    };
                    let spool = Some(message.stamp.spool).filter(|it| plan.spools.contains(it));
                    let stored = plan.leaf.takes(message.offset, spool.unwrap_or(0), message.bytes);
                    if !stored.is_none_or(|it| take(message.offset, it)) || at.bytes >= bytes_end {
                        break 'reading;
                    }
                }
                at.offset = at.offset.max(block.head.end.min(end));
                yield_now().await;
            }
        }
        // Only a salvage leaves gaps, whose size is not known.
        Ok(if at.offset == committed.offset { committed } else { at })
    }
}
