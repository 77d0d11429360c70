//! A command on its way between cores. Unlike the protocols, a frame stands alone: it names its
//! space and its place among its connection's commands. It is never stored.

use super::{Command, Op, Style};

const HEAD_BYTES: usize = 44;
/// An array of one string with an 8-bit length, which is how an index takes the key.
const KEY_HEAD: [u8; 2] = [0x91, 0xd9];

/// One whole frame.
#[derive(Clone, Copy)]
pub struct Frame<'a>(pub &'a [u8]);

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn encode(command: &Command<'_>, space: u32, number: u32, out: &mut Vec<u8>) {
        let Command { op, style, key, flags, exptime, cas, delta, initial, .. } = *command;
        let amounts = [delta, initial.unwrap_or(0)].map(u64::to_le_bytes);
        let counts = matches!(op, Op::Increment | Op::Decrement);
        let value = if counts { amounts.as_flattened() } else { command.value };
        let (mut head, bytes) = ([0; HEAD_BYTES], HEAD_BYTES + key.len() + value.len());
        for (at, word) in [bytes as u32, space, number, style.opaque, flags].iter().enumerate() {
            head[4 * at..][..4].copy_from_slice(&word.to_le_bytes());
        }
        head[20..28].copy_from_slice(&exptime.to_le_bytes());
        head[28..36].copy_from_slice(&cas.to_le_bytes());
        let bits = u8::from(style.is_quiet) | u8::from(style.is_verbose) << 1;
        head[36..].copy_from_slice(&[
            op as u8,
            style.opcode,
            style.is_binary.into(),
            bits,
            initial.is_some().into(),
            KEY_HEAD[0],
            KEY_HEAD[1],
            key.len() as u8,
        ]);
        out.reserve(bytes);
        out.extend_from_slice(&head);
        out.extend_from_slice(key);
        out.extend_from_slice(value);
    }

    /// The first of some frames.
    #[inline(always)]
    pub fn first(frames: &'a [u8]) -> Option<Self> {
        Some(Self(&frames[..u32::from_le_bytes(*frames.first_chunk()?) as usize]))
    }

    #[inline(always)]
    fn at<const N: usize>(self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("a frame has its head")
    }

    #[inline(always)]
    pub fn space(self) -> u32 {
        u32::from_le_bytes(self.at(4))
    }

    /// Counts from 0 on each connection, and wraps around.
    #[inline(always)]
    pub fn number(self) -> u32 {
        u32::from_le_bytes(self.at(8))
    }

    #[inline(always)]
    pub fn op(self) -> Op {
        Op::ALL[usize::from(self.0[36])]
    }

    /// The key as MessagePack.
    #[inline(always)]
    pub fn index_key(self) -> &'a [u8] {
        &self.0[HEAD_BYTES - KEY_HEAD.len() - 1..HEAD_BYTES + usize::from(self.0[HEAD_BYTES - 1])]
    }

    #[inline(always)]
    pub fn command(self) -> Command<'a> {
        let [_, opcode, is_binary, bits, has_initial, _, _, key_bytes] = self.at(36);
        let (key, value) = self.0[HEAD_BYTES..].split_at(key_bytes.into());
        let mut command = Command {
            op: self.op(),
            style: Style {
                is_binary: is_binary != 0,
                is_quiet: bits & 1 != 0,
                is_verbose: bits & 2 != 0,
                opcode,
                opaque: u32::from_le_bytes(self.at(12)),
            },
            key,
            value,
            flags: u32::from_le_bytes(self.at(16)),
            exptime: i64::from_le_bytes(self.at(20)),
            cas: u64::from_le_bytes(self.at(28)),
            delta: 0,
            initial: None,
        };
        if matches!(command.op, Op::Increment | Op::Decrement) {
            let [delta, initial] = [16, 8].map(|back| self.at(self.0.len() - back));
            (command.value, command.delta) = (&[], u64::from_le_bytes(delta));
            command.initial = (has_initial != 0).then_some(u64::from_le_bytes(initial));
        }
        command
    }
}
