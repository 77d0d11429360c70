//! What the members of a replica set say to each other, and what each keeps about the set.

mod history;
mod messages;

pub use history::{Era, History, Id, LaneId, Offsets, Plan, Term};
pub use messages::{
    FRAME_PREFIX_BYTES, Kind, Member, Piece, Report, Request, Seat, Standing, Versions, decode,
    encode, frame, split_frame,
};
