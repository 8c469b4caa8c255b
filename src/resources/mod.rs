//! What a pipeline may use: memory and cores.

mod memory;
mod workers;

pub(crate) use self::memory::{Budget, Pool, Reservation};
pub(crate) use self::workers::{Task, Workers};
