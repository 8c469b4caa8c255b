//! What the pipeline hands over for one checkpoint.

use std::sync::Arc;

use frazil_connector_api::Boundary;
use uuid::Uuid;

use super::Staged;
use crate::lake::new_id;
use crate::lake::records::Notes;
use crate::writer::{Changes, Target};

/// Every member table at one boundary.
pub(crate) struct Cut {
    pub boundary: Boundary,
    /// The dead letters come first, and are committed before any other.
    pub members: Vec<Member>,
    pub notes: Notes,
    /// Every file of a later cut has a later name, unless it is a copy's.
    pub(super) files_after: Uuid,
}

impl Cut {
    /// No writer may have taken a change since `members` was cut.
    pub fn new(boundary: Boundary, members: Vec<Member>, notes: Notes) -> Self {
        Self { boundary, members, notes, files_after: new_id() }
    }
}

pub(crate) struct Member {
    pub target: Arc<Target>,
    pub work: Work,
}

/// What a table has for a checkpoint, which may be nothing.
pub(crate) enum Work {
    Live(Option<Changes>),
    /// With the id of the copy.
    Copying(Uuid, Option<Staged>),
}

impl Member {
    pub fn changes(&self) -> Option<&Changes> {
        if let Work::Live(changes) = &self.work { changes.as_ref() } else { None }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.work, Work::Live(None) | Work::Copying(_, None))
    }
}
