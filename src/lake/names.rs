//! The names of our files. Each says when it was made and by what, which is how orphan removal knows whether it can
//! still be committed.

use std::sync::{Arc, Mutex};

use frazil_connector_api::locked;
use uuid::Uuid;

const PIPELINE: &str = "-frazil";
const MAINTENANCE: &str = "-frazil-tidy";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Maker {
    Pipeline,
    Maintenance,
}

static LATEST: Mutex<Uuid> = Mutex::new(Uuid::nil());

/// Later than any that this process has made or been shown, whatever its clock says.
pub(crate) fn new_id() -> Uuid {
    /// An id starts with 48 bits of milliseconds.
    const MILLISECOND: u128 = 1 << 80;
    let mut latest = locked(&LATEST);
    let (now, next) = (Uuid::now_v7(), (latest.as_u128() / MILLISECOND + 1).wrapping_mul(MILLISECOND));
    *latest = if now > *latest { now } else { Uuid::from_u128(next + now.as_u128() % MILLISECOND) };
    *latest
}

/// Orphan removal may take the files up to that id, which a process with a faster clock may have made.
pub(crate) fn keep_ids_after(id: Uuid) {
    let mut latest = locked(&LATEST);
    *latest = id.max(*latest);
}

pub(super) fn new_name(maker: Maker) -> String {
    format!("{}{}", new_id(), if maker == Maker::Pipeline { PIPELINE } else { MAINTENANCE })
}

/// With the id that orders the file among its maker's. `None` for another engine's.
pub(crate) fn maker_of(location: &str) -> Option<(Maker, Uuid)> {
    let (id, rest) = location.rsplit('/').next()?.split_at_checked(uuid::fmt::Hyphenated::LENGTH)?;
    let maker = if rest.starts_with(MAINTENANCE) { Maker::Maintenance } else { Maker::Pipeline };
    Some((maker, id.parse().ok()?)).filter(|_| rest.starts_with(PIPELINE))
}

/// The files that maintenance writes for one commit, which it removes if that is certain not to land.
#[derive(Debug, Clone)]
pub(crate) struct NewFiles {
    /// All of them have later ids.
    pub began: Uuid,
    locations: Arc<Mutex<Vec<String>>>,
}

impl NewFiles {
    pub fn begin() -> Self {
        Self { began: new_id(), locations: Arc::default() }
    }

    pub(super) fn note(&self, location: &str) {
        locked(&self.locations).push(location.to_owned());
    }

    pub fn is_empty(&self) -> bool {
        locked(&self.locations).is_empty()
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.locations))
    }
}
